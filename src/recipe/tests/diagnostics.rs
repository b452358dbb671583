//! The message for each kind of mistake.

use insta::assert_snapshot;

use super::{START, diagnose};

fn after_start(stages: &str) -> String {
    diagnose(&format!("{START}{}", stages.trim_start()), &[])
}

#[test]
fn a_newer_version_is_the_only_fault() {
    let text = "version = 2\nfuture = true\n[stages.a]\nkind = 'teleport'\n";
    assert_snapshot!(diagnose(text, &[]).replace(env!("CARGO_PKG_VERSION"), "X"));
}

#[test]
fn outline() {
    let texts = ["", "version = '1'\nstages = {}", "version = 0\nvars = []\n[stage.a]"];
    assert_snapshot!(texts.map(|text| diagnose(text, &[])).join("\n"));
}

#[test]
fn syntax() {
    assert_snapshot!(after_start(
        "[stages.a]\nkind = stats\ninput = \"C:\\models\"\njson = “a”\nkind = 'stats'"
    ));
}

#[test]
fn values_that_json_lacks() {
    assert_snapshot!(after_start(
        "vars = { day = 2024-05-06, far = inf, huge = 99999999999999999999 }
        stages.a = { kind = 'stats', input = 'model' }"
    ));
}

#[test]
fn keys_and_kinds() {
    assert_snapshot!(after_start(
        "stages.a = { kind = 'stat', input = 'model' }
        stages.b = { kind = 'stats', inptu = 'model', colour = 'red' }
        stages.c = { kind = 'stats' }
        stages.d = { kind = 'quantize', input = 'model', rules = [{ mach = '*', type = 'F16' }] }
        stages.e = 'stats'"
    ));
}

#[test]
fn values() {
    assert_snapshot!(after_start(
        "stages.a = { kind = 'quantize', input = 'model', preset = 'Q4_KM', effort = 'maxx' }
        stages.b = { kind = 'quantize', input = 'model', type = 'f16', fallback = true }
        stages.c = { kind = 'stats', input = 'model', big = 'large', match = 7 }
        stages.d = { kind = 'stats', input = 'model', big = { sgima = 6 }, match = ['a', 1] }
        stages.e = { kind = 'stats', input = 'model', big = { sigma = -1 }, match = [] }"
    ));
}

#[test]
fn links() {
    assert_snapshot!(after_start(
        "stages.a = { kind = 'stats', input = 'c' }
        stages.b = { kind = 'stats', input = 'model', reference = 'a' }
        stages.c = { kind = 'stats', input = 'b' }
        stages.d = { kind = 'stats', input = 'd' }
        stages.idle = { kind = 'load', source = 'm.gguf' }
        stages.other = { kind = 'load', source = 'm.gguf' }
        stages.typo = { kind = 'stats', input = 'ohter' }"
    ));
}

#[test]
fn a_stage_is_checked_along_its_edge_and_despite_faults_upstream() {
    assert_snapshot!(after_start(
        "stages.a = { kind = 'quantize', input = 'model', type = 'F16' }
        stages.b = { kind = 'quantize', input = 'a', type = 'F16' }
        stages.c = { kind = 'stats', input = 'b', jsno = 'a' }
        stages.d = { kind = 'quantize', input = 'c', type = 'F16' }
        stages.e = { kind = 'stats', input = 'd', json = '/a' }"
    ));
}

#[test]
fn variables() {
    let text = format!(
        "{START}{}",
        "vars = { early = '${late}', late = 'x', sigma = 6, name = 'n' }
        stages.a = { kind = 'stats', input = 'model', json = '${nmae}', html = '${HOME}' }
        stages.b = { kind = 'stats', input = 'model', json = '${name', html = '$name.html' }
        stages.c = { kind = 'stats', input = 'model', big = '${name}', for_each = { n = [1] } }
        stages.d = { kind = 'stats', input = 'model', json = '${n}', html = '${early}' }"
    );
    assert_snapshot!(diagnose(&text, &[("sigma", "6.5"), ("naem", "x")]));
}

#[test]
fn loops() {
    assert_snapshot!(after_start(
        "vars.v = 1
        stages.a = { kind = 'stats', input = 'model', for_each = { v = [1], e = [], n = 'x' } }
        stages.b = { kind = 'stats', input = 'model', for_each = { i = [1, 2, '${v}'] } }
        stages.c = { kind = 'stats', input = 'b', for_each = { i = [3] } }
        stages.d = { kind = 'stats', input = 'model', for_each = { i = [2, 3] }, reference = 'b' }"
    ));
}

#[test]
fn a_fault_in_ten_repeats_shows_once() {
    assert_snapshot!(after_start(
        "stages.a = { kind = 'stats', input = 'model', for_each.n = [0,1,2,3,4,5,6,7,8,9] }
        stages.b = { kind = 'stats', input = 'a', json = 'one.json', html = '../${n}' }
        stages.c = { kind = 'stats', input = 'a', json = '${absent}', big = 0 }"
    ));
}

#[test]
fn output_paths() {
    assert_snapshot!(after_start(
        r"stages.a = { kind = 'stats', input = 'model', json = 'x/a', html = './x//y/../a' }
        stages.b = { kind = 'stats', input = 'model', json = 'X/A', html = 'x/a/b', dump = 'x' }
        stages.c = { kind = 'stats', input = 'model', json = 'C:/a', html = '~/a', dump = 'a\b' }
        stages.d = { kind = 'stats', input = 'model', json = 'a/../..', html = '', dump = 'x/ab' }"
    ));
}
