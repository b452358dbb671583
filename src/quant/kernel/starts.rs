//! Where the search starts. See [`super::fit`] for what a pair means.

type Starts = &'static [(f32, f32)];

pub(super) fn first(starts: Starts, count: usize) -> Starts {
    &starts[..count.min(starts.len())]
}

pub(super) fn signed(_bits: u32) -> Starts {
    &[
        (-1., 0.),
        (1., 0.),
        (-1., 0.4),
        (-1., -0.4),
        (1., 0.4),
        (1., -0.4),
        (-1., 0.8),
        (1., -1.),
        (1., -2.),
        (1., -3.),
    ]
}

pub(super) fn from_zero(_bits: u32) -> Starts {
    &[
        (0., 0.),
        (0.3, 0.3),
        (-0.3, -0.3),
        (0.3, -0.3),
        (-0.3, 0.3),
        (0.6, 0.),
        (0., 0.6),
        (-0.6, 0.),
        (0., -0.6),
    ]
}

pub(super) const NON_LINEAR: Starts =
    &[(-1., 0.), (1., 0.), (-1., 8.), (-1., -8.), (1., 8.), (1., -8.)];
