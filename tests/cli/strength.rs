//! The strength that `equalize` takes when the recipe gives none.

use crate::support::{Gguf, Llama, Project, imatrix_for, kind, relative_error};

const MODEL: Llama = Llama { layers: 1, kind: kind::F32, ..Llama::TINY };
const NORMS: [&str; 2] = ["blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"];

/// Several types after one `equalize`. The attention's input has outlier channels, and the
/// feed-forward layer's input has channels of nearly equal size.
fn ladder(types: &str) -> Project {
    let model = MODEL.build();
    let mut imatrix = imatrix_for(&model);
    for part in ["gate", "up"] {
        let sums = imatrix.tensor_mut(&format!("blk.0.ffn_{part}.weight.in_sum2"));
        sums.edit(|sums| (0..256).for_each(|at| sums[at] = 1.0 + 0.2 * (at % 2) as f32));
    }
    let project = Project::with_model(&model);
    project.write("imatrix.gguf", imatrix.to_bytes()).recipe(format!(
        "version = 1
        vars.strength = 'auto'
        [stages]
        model = {{ kind = 'load', source = 'model.gguf' }}
        weighted = {{ kind = 'imatrix-weight', input = 'model', file = 'imatrix.gguf' }}
        equalized = {{ kind = 'equalize', input = 'weighted', strength = '${{strength}}' }}
        rounded = {{ kind = 'quantize', input = 'equalized', type = '${{type}}', for_each.type = {types} }}
        file = {{ kind = 'encode', input = 'rounded', format = 'gguf', path = '${{type}}.gguf' }}"
    ));
    project
}

fn output(project: &Project, kind: &str, strength: &str) -> Gguf {
    project.run(&["--set", &format!("strength={strength}")]).succeeds();
    project.gguf(&format!("dist/{kind}.gguf"))
}

/// For each of the norms, the explicit strength that gives it the weights that "auto" gives it.
fn chosen(project: &Project, kind: &str) -> [&'static str; 2] {
    let auto = output(project, kind, "auto");
    let explicit = ["0", "0.15", "0.3"].map(|strength| (strength, output(project, kind, strength)));
    NORMS.map(|norm| {
        let error =
            |it: &Gguf| relative_error(&it.tensor(norm).values(), &auto.tensor(norm).values());
        explicit.iter().find(|(_, it)| error(it) < 1e-5).expect("it is one of the three").0
    })
}

#[test]
fn each_input_and_each_type_of_a_ladder_gets_its_own_strength() {
    let project = ladder("['Q8_0', 'Q2_K']");
    assert_eq!(chosen(&project, "Q8_0"), ["0.3", "0"]);
    assert_eq!(chosen(&project, "Q2_K"), ["0", "0"]);
}

#[test]
fn a_file_does_not_depend_on_the_rest_of_its_ladder() {
    let [alone, among] = ["['Q2_K']", "['Q8_0', 'Q2_K']"].map(ladder);
    assert!(output(&alone, "Q2_K", "auto") == output(&among, "Q2_K", "auto"));
}

#[test]
fn a_weaker_strength_is_taken_back_on_both_sides_of_a_channel() {
    let product = |model: &Gguf| -> Vec<f32> {
        let (gains, up) = (model.tensor(NORMS[1]).values(), model.tensor("blk.0.ffn_gate.weight"));
        up.values().iter().zip(gains.iter().cycle()).map(|(weight, gain)| weight * gain).collect()
    };
    let found = output(&ladder("['Q8_0']"), "Q8_0", "auto");
    assert!(relative_error(&product(&MODEL.build()), &product(&found)) < 0.01);
}

#[test]
fn other_text_is_no_strength() {
    for wrong in ["strength=high", "strength=1.5", "strength=NaN"] {
        ladder("['Q8_0']").run(&["--set", wrong]).fails_with(&["is not a strength", "\"auto\""]);
    }
}
