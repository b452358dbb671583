//! The texts that `calibrate` and `evaluate` use when a recipe names none. A language model wrote
//! them, and the two sets share nothing.

pub(crate) struct BuiltIn {
    /// Each text's file name and contents.
    pub texts: &'static [(&'static str, &'static str)],
    /// How many tokens are taken by default.
    pub tokens: usize,
}

macro_rules! texts {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../texts/", $folder, "/", $name)))),*]
    };
}

pub(crate) const CALIBRATION: BuiltIn = BuiltIn {
    texts: texts!("calibration": "chat.jsonl", "prose.txt", "code.txt", "languages.txt", "math.txt"),
    tokens: 32768,
};

/// Half of each chunk is scored.
pub(crate) const EVALUATION: BuiltIn = BuiltIn {
    texts: texts!("evaluation": "chat.jsonl", "prose.txt", "code.txt", "languages.txt"),
    tokens: 32768,
};
