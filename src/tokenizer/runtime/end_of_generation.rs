//! The tokens that llama.cpp stops at by their names, and treats as control tokens.

pub const NAMES: [&str; 24] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
];

/// Whether llama.cpp never stops at a token, even under a key, in a vocabulary that `has` others.
pub fn is_exempt(text: &str, has: impl Fn(&str) -> bool) -> bool {
    let any = |texts: &[&str]| texts.iter().any(|text| has(text));
    match text {
        "<|end|>" => any(&["<|call|>", "<|calls|>"]) && any(&["<|return|>", "<|flush|>"]),
        "</s>" => any(&["<|tool_response>", "<rfl:parameter name=\""]),
        _ => false,
    }
}
