//! Which type each tensor gets (presets, rules and size targets), and rounding it to that type.

mod choice;
pub(crate) mod diagnostics;
mod eligible;
mod head;
mod mix;
mod names;
mod presets;
mod rounding;
mod target;
#[cfg(test)]
mod tests;

pub(crate) use choice::{Basis, Policy, Rule};
pub(crate) use eligible::Fallback;
pub(crate) use names::{PresetName, Type, TypeName};
pub(crate) use presets::set_file_type;
pub(crate) use rounding::{Rounder, round_all};
pub(crate) use target::{Budget, Planning, SizeTarget, TargetStatus};
