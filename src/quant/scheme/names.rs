//! The schemes' names: compressed-tensors' own, and `MLX_4BIT` and the like.

use std::fmt;
use std::sync::LazyLock;

use super::{Loader, Numbers, Scheme};
use crate::quant::GgmlType;

/// The groups of integers that Marlin and MLX take.
const GROUPS: [usize; 3] = [128, 64, 32];

/// Each kind in its usual group, under its plain name.
const USUAL: [(&str, Loader, Numbers, Option<usize>); 14] = [
    ("W4A16", Loader::Vllm, Numbers::Signed(4), Some(128)),
    ("W4A16_ASYM", Loader::Vllm, Numbers::ZeroPoint, Some(128)),
    ("W8A16", Loader::Vllm, Numbers::Signed(8), Some(128)),
    ("FP8_DYNAMIC", Loader::Vllm, Numbers::Fp8, None),
    ("FP8_BLOCK", Loader::Vllm, Numbers::Fp8Block, Some(Scheme::BLOCK)),
    ("NVFP4A16", Loader::Vllm, Numbers::Nvfp4, Some(16)),
    ("MXFP4A16", Loader::Vllm, Numbers::Mxfp4, Some(32)),
    ("MLX_2BIT", Loader::Mlx, Numbers::Biased(2), Some(64)),
    ("MLX_3BIT", Loader::Mlx, Numbers::Biased(3), Some(64)),
    ("MLX_4BIT", Loader::Mlx, Numbers::Biased(4), Some(64)),
    ("MLX_5BIT", Loader::Mlx, Numbers::Biased(5), Some(64)),
    ("MLX_6BIT", Loader::Mlx, Numbers::Biased(6), Some(64)),
    ("MLX_8BIT", Loader::Mlx, Numbers::Biased(8), Some(64)),
    ("MLX_MXFP4", Loader::Mlx, Numbers::Mxfp4, Some(32)),
];

static ALL: LazyLock<Vec<(String, Scheme)>> = LazyLock::new(|| {
    let in_groups = |(_, usual): (_, Scheme)| {
        let others = GROUPS.into_iter().filter(move |_| usual.is_of_integers());
        let others = others.map(move |group| Scheme { group: Some(group), ..usual });
        [usual].into_iter().chain(others.filter(move |it| *it != usual))
    };
    Scheme::usual().flat_map(in_groups).map(|it| (it.to_string(), it)).collect()
});

impl Scheme {
    /// Those that are presets too. Their float type is settled once there is a model.
    pub fn usual() -> impl Iterator<Item = (&'static str, Self)> {
        USUAL.into_iter().map(|(name, loader, numbers, group)| {
            (name, Self { loader, numbers, group, float: GgmlType::BF16 })
        })
    }

    pub fn all() -> impl Iterator<Item = (&'static str, Self)> {
        ALL.iter().map(|(name, scheme)| (name.as_str(), *scheme))
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::all().find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1)
    }

    pub fn is_of_integers(self) -> bool {
        matches!(self.numbers, Numbers::Signed(_) | Numbers::ZeroPoint | Numbers::Biased(_))
    }

    pub fn as_mxfp4(self) -> Self {
        Self { numbers: Numbers::Mxfp4, group: Some(32), ..self }
    }

    /// Itself, and then in each smaller group that its runtime takes.
    pub fn with_fallbacks(self) -> impl Iterator<Item = Self> {
        let groups = GROUPS.map(Some).into_iter();
        let smaller = groups.filter(move |it| self.is_of_integers() && *it < self.group);
        [self].into_iter().chain(smaller.map(move |group| Self { group, ..self }))
    }
}

/// As in `W4A16` and `W4A16_G64`.
impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let usual = USUAL.iter().find(|it| (it.1, it.2) == (self.loader, self.numbers));
        let (name, .., group) = usual.expect("each scheme comes from the table");
        match self.group.filter(|_| self.group != *group) {
            Some(group) => f.pad(&format!("{name}_G{group}")),
            None => f.pad(name),
        }
    }
}

impl Loader {
    /// The `format` of `encode` that writes for it.
    pub fn format(self) -> &'static str {
        match self {
            Self::Transformers => "safetensors",
            Self::Vllm => "compressed-tensors",
            Self::Mlx => "mlx",
        }
    }
}
