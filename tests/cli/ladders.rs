//! `for_each` over tables, and `--only` for one repeat.

use crate::support::{Llama, Project, chain, kind};

const RUNGS: &str = "[
    { preset = 'Q8_0', limit = 1.0, rules = [] },
    { preset = 'Q4_0', limit = '${limit}', rules = [{ match = '*ffn_down*', type = 'F16' }] },
]";

fn ladder(rungs: &str) -> Project {
    let model = Llama { layers: 1, width: 64, ffn_width: 96, ..Llama::READER };
    let project = Project::with_text(&model.build());
    let stages = chain(&[
        ("load", "source = 'model.gguf'"),
        ("quantize", &format!("for_each = {rungs}\npreset = '${{preset}}'\nrules = '${{rules}}'")),
        ("encode", "format = 'gguf'\npath = '${preset}.gguf'"),
        (
            "evaluate",
            "text = 'text.txt'\ncontext = 32\nchunks = 2\nmax_kld = '${limit}'\nhtml = 'r.html'",
        ),
    ]);
    project
        .recipe(stages.replacen("limit = '${limit}'", "limit = '${low}'", 1) + "[vars]\nlow = 0.5");
    project
}

#[test]
fn each_repeat_has_its_own_rules_and_gate() {
    let project = ladder(RUNGS);
    project.run(&["--set=low=0"]).fails_with(&["evaluate[limit=0.0, preset=Q4_0]"]);
    project.run(&[]).succeeds();
    let down = |file| project.gguf(file).tensor("blk.0.ffn_down.weight").kind;
    assert_eq!([down("dist/Q8_0.gguf"), down("dist/Q4_0.gguf")], [8, kind::F16]);
    assert!(String::from_utf8(project.read("dist/r.html")).unwrap().contains("1. Q4_0.gguf"));
}

#[test]
fn only_picks_one_repeat_with_its_gate_and_the_lock_keeps_the_others() {
    let project = ladder(RUNGS);
    let locked = || -> Vec<_> {
        let lock = project.json("dist/recipe.lock");
        lock["outputs"].as_array().unwrap().iter().map(|it| it["path"].clone()).collect()
    };
    project.run(&["--only", "encode[preset=Q8_0]", "--set=low=0"]).succeeds();
    assert_eq!(locked(), ["Q8_0.gguf"]);
    project.pipe(&["verify", "dist/recipe.lock", "--rebuild"]).succeeds();
    project.run(&["--only", "encode[preset=Q4_0]", "--set=low=0"]).fails_with(&["max_kld"]);
    let second = project.run(&["--only", "encode[preset=Q4_0]"]).succeeds();
    assert!(!second.mentions("was made from other"), "{second:?}");
    assert_eq!(locked(), ["Q4_0.gguf", "Q8_0.gguf"]);
    project.run(&["--only", "encode[preset=Q2_K]"]).fails_with(&["no repeat", "preset=Q4_0]"]);
}

#[test]
fn tables_that_do_not_fit_together_are_refused() {
    for (rungs, phrase) in [
        (RUNGS.replace(", rules = []", ""), "only one of this table and the first has `rules`"),
        (RUNGS.replace("'Q8_0', limit = 1.0", "'Q4_0', limit = 0.5"), "same texts and numbers"),
        (RUNGS.replace("'Q8_0'", "['Q8_0']"), "cannot be part of a text"),
        (RUNGS.replace("type =", "typ ="), "unknown key `typ`"),
        ("[]".into(), "`for_each` cannot be an empty list"),
        ("['Q8_0']".into(), "an item of `for_each`"),
    ] {
        ladder(&rungs).check().fails_with(&[phrase]);
    }
}

#[test]
fn the_plan_is_short_and_each_warning_names_its_files() {
    let project = ladder("{ preset = ['Q4_K_M', 'Q4_K_S', 'Q8_0'], rules = ['unused'] }");
    let recipe = String::from_utf8(project.read("recipe.toml")).unwrap();
    project.recipe(recipe.replace("rules = '${rules}'", "").replace("'${limit}'", "1.0"));
    let plan = project.plan(&[]).succeeds().says(&["Q4_K_M.gguf, Q4_K_S.gguf: falling back"]);
    assert!(
        plan.stderr.matches("warning:").count() == 1 && !plan.mentions("Q8_0.gguf"),
        "{plan:?}"
    );
    assert!(
        plan.stdout.lines().count() < 10 && plan.stdout.contains("\ntime    about "),
        "{plan:?}"
    );
    assert!(project.plan(&["--tensors"]).stdout.contains("blk.0.attn_q.weight"));
}
