//! Which type each tensor gets (presets, rules and size targets), and rounding it to that type.

mod choice;
pub(crate) mod diagnostics;
mod eligible;
mod head;
mod label;
mod limits;
mod mix;
mod names;
mod peaks;
mod presets;
mod rounding;
mod target;
#[cfg(test)]
mod tests;

pub(crate) use choice::{Basis, Policy, Rule};
pub(crate) use eligible::Fallback;
pub(crate) use label::{label_of, set_file_type};
pub(crate) use limits::Limits;
pub(crate) use names::{Aim, PresetName, Type, TypeName};
pub(crate) use presets::Preset;
pub(crate) use rounding::{Rounder, Roundings, round_all, tuned};
pub(crate) use target::{Budget, Planning, SizeTarget, TargetStatus};
