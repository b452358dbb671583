//! The lock: all that is needed to check a release and to make it again. It holds no time and no
//! machine's name, so it is as reproducible as the outputs.

mod compare;
mod describe;
mod listings;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

pub(crate) use describe::LockReport;

use crate::error::{Fault, Result, fault};
use crate::exec::PartialFile;
use crate::format::InputFile;
use crate::plan::{Plan, outdated};
use crate::quant::Loss;
use crate::report::Mix;
use crate::source::without_byte_order_mark;

const VERSION: u64 = 1;

/// This is far above the lock of many presets of a model with thousands of tensors.
const MAX_BYTES: usize = 128 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Lock {
    pub version: u64,
    /// The version of pipe that made the outputs.
    pub pipe: String,
    pub recipe: serde_json::Value,
    pub inputs: Vec<LockedInput>,
    pub outputs: Vec<LockedOutput>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LockedInput {
    /// As the recipe or `--set` gave it.
    pub path: String,
    /// The file's name within a folder or a split model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<String>,
    /// What an `hf:` source resolved to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    pub bytes: u64,
    pub sha256: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LockedOutput {
    pub stage: String,
    pub path: String,
    pub bytes: u64,
    pub sha256: String,
    /// The relative error of the rounded tensors together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tensors: Vec<LockedTensor>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LockedTensor {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub elements: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    pub bytes: u64,
    /// Locates the tensor that differs when the file's SHA-256 does. It is no proof of integrity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crc32: Option<String>,
    /// Why a target chose its type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// The plan's inputs, once they are hashed.
pub(super) fn inputs(plan: &Plan) -> Vec<LockedInput> {
    let inputs = plan.sources.iter().map(|source| LockedInput {
        path: source.path.clone(),
        member: source.member.clone(),
        commit: source.commit.clone(),
        bytes: source.file.len() as u64,
        sha256: source.file.sha256.get().map(hex::encode).unwrap_or_default(),
    });
    inputs.collect::<BTreeSet<_>>().into_iter().collect()
}

impl Lock {
    /// pipe 0.1 wrote every output as `bare = true` does now.
    pub fn recipe_to_rebuild(&self) -> serde_json::Value {
        let mut recipe = self.recipe.clone();
        let stages = recipe.get_mut("stages").and_then(|stages| stages.as_object_mut());
        for (_, stage) in stages.into_iter().flatten() {
            if self.pipe.starts_with("0.1.") && stage["kind"] == "encode" {
                stage["bare"] = true.into();
            }
        }
        recipe
    }

    /// `earlier` supplies the entries of the stages that `--only` left out.
    pub(super) fn new(plan: &Plan, mut outputs: Vec<LockedOutput>, earlier: Option<Self>) -> Self {
        let mut inputs = inputs(plan);
        if let Some(mut earlier) = earlier {
            earlier.outputs.retain(|old| {
                plan.left_out.contains(&old.stage) && outputs.iter().all(|it| it.path != old.path)
            });
            earlier.inputs.retain(|old| inputs.iter().all(|input| input.path != old.path));
            outputs.append(&mut earlier.outputs);
            inputs.append(&mut earlier.inputs);
        }
        inputs.sort();
        outputs.sort_by(|a, b| a.path.cmp(&b.path));
        let pipe = env!("CARGO_PKG_VERSION").into();
        Self { version: VERSION, pipe, recipe: plan.recipe.clone(), inputs, outputs }
    }

    /// The paths of the outputs that `--only` keeps although they are stale.
    pub(super) fn outdated_by(&self, plan: &Plan) -> Vec<String> {
        let Ok(recipe) = crate::recipe::compile_resolved(&self.recipe) else { return Vec::new() };
        let found = inputs(plan);
        let changed = found.iter().filter(|input| !self.inputs.contains(input));
        let changed: Vec<_> = changed.map(|input| &*input.path).collect();
        let is_stale = |it: &&LockedOutput| outdated(plan, &recipe, &changed, &it.stage, &it.path);
        self.outputs.iter().filter(is_stale).map(|output| output.path.clone()).collect()
    }

    /// Maps each `hf:` source to its address at the commit that it resolved to.
    pub fn pins(&self) -> BTreeMap<String, String> {
        self.inputs.iter().filter_map(LockedInput::pinned).collect()
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(InputFile::open(path)?.bytes()).map_err(|fault| fault.about(path.display()))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let foreign = |cause: serde_json::Error| -> Fault {
            fault!("this is not a lock: {cause}").hint("`pipe run` writes <recipe stem>.lock")
        };
        if bytes.len() > MAX_BYTES {
            return Err(fault!("this is not a lock: it is over {} MiB", MAX_BYTES >> 20));
        }
        let bytes = without_byte_order_mark(bytes);
        let Versioned { version } = serde_json::from_slice(bytes).map_err(foreign)?;
        if version > VERSION {
            return Err(fault!("this lock is version {version}, and needs a newer pipe"));
        }
        let lock: Self = serde_json::from_slice(bytes).map_err(foreign)?;
        match lock.outputs.iter().find(|output| !stays_inside(&output.path)) {
            Some(output) => Err(fault!("the output {} leaves the lock's folder", output.path)),
            None => Ok(lock),
        }
    }

    pub(super) fn text(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }
}

fn stays_inside(path: &str) -> bool {
    let depth = Path::new(path).components().try_fold(0usize, |depth, part| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        Component::RootDir | Component::Prefix(_) => None,
    });
    depth.is_some()
}

impl LockedInput {
    fn pinned(&self) -> Option<(String, String)> {
        let commit = self.commit.as_ref()?;
        let mut parts: Vec<_> = self.path.splitn(3, '/').map(str::to_owned).collect();
        let name = parts.get_mut(1)?;
        *name = format!("{}@{commit}", name.split('@').next()?);
        Some((self.path.clone(), parts.join("/")))
    }

    pub fn name(&self) -> String {
        match &self.member {
            Some(member) => format!("{} ({member})", self.path),
            None => self.path.clone(),
        }
    }
}

impl LockedOutput {
    /// The entry of a finalized file. A printed table has none.
    pub(super) fn of(file: &PartialFile<'_>) -> Option<Self> {
        let (artifact, digest) = (file.artifact, file.digest());
        let tensors = artifact.output.tensors().iter().enumerate();
        let tensors = tensors.map(|(index, tensor)| LockedTensor {
            name: tensor.name.clone(),
            kind: tensor.encoding.to_string(),
            elements: tensor.shape.elements() as u64,
            offset: tensor.offset,
            bytes: tensor.bytes,
            crc32: digest.crc32(index),
            reason: artifact.is_left_to_target(tensor).then(|| tensor.reason.clone()),
        });
        Some(Self {
            stage: artifact.stage.clone(),
            path: artifact.output.path.clone()?,
            bytes: digest.position,
            sha256: digest.sha256(),
            error: file.loss().map(Loss::relative).filter(|error| error.is_finite()),
            tensors: tensors.collect(),
        })
    }

    pub fn mix(&self) -> Mix {
        Mix::of(self.tensors.iter().map(|it| (it.kind.clone(), it.elements, it.bytes)))
    }
}
