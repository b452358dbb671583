//! LoRA adapters as peft saves them, each beside the checkpoint that merging it must give.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{Checkpoint, Project, Random, Stored, Weights, chain, to_safetensors};

pub struct Adapter {
    pub base: Checkpoint,
    pub merged: Checkpoint,
    pub config: Value,
    /// Without peft's `base_model.model.`.
    pub tensors: Weights,
}

/// A recipe that converts `hf/` to `out.gguf`. `adapter` is the key's value in TOML.
pub fn with_adapter(adapter: &str) -> String {
    let load = format!("source = 'hf'\nadapter = {adapter}");
    chain(&[("load", &load), ("encode", "format = 'gguf'\npath = 'out.gguf'")])
}

/// `[rows, columns]` as `[columns, rows]`.
pub fn transposed(values: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| values.iter().skip(column).step_by(columns)).copied().collect()
}

/// B·A for B of `[outputs, rank]` and A of `[rank, inputs]`.
pub fn product(b: &[f32], a: &[f32], rank: usize) -> Vec<f32> {
    let columns = transposed(a, a.len() / rank);
    let dot = |row: &[f32], column: &[f32]| row.iter().zip(column).map(|(x, y)| x * y).sum();
    b.chunks(rank).flat_map(|row| columns.chunks(rank).map(|column| dot(row, column))).collect()
}

impl Adapter {
    /// Its scaling is 2 at its rank of 4.
    pub fn new(base: Checkpoint) -> Self {
        let config = json!({
            "peft_type": "LORA", "r": 4, "lora_alpha": 8, "lora_dropout": 0.05, "bias": "none",
            "base_model_name_or_path": "owner/base", "target_modules": ".*", "arrow_config": null,
        });
        Self { merged: base.clone(), base, config, tensors: Weights::new() }
    }

    pub fn set(&mut self, key: &str, value: Value) -> &mut Self {
        self.config[key] = value;
        self
    }

    /// Stores a tensor of multiples of 1/16, so that products and their sums are exact.
    pub fn draw(&mut self, name: &str, shape: &[usize]) -> Vec<f32> {
        let seed = name.bytes().map(u64::from).sum::<u64>() + self.tensors.len() as u64;
        let values = Random(seed).weights(shape.iter().product(), 4.0);
        let values: Vec<_> = values.iter().map(|it| it.round().clamp(-8.0, 8.0) / 16.0).collect();
        self.tensors.insert(name.into(), Stored::new(Dtype::F16, shape, &values));
        values
    }

    /// Edits the values of a tensor of the merged checkpoint, which becomes F32.
    pub fn expect(&mut self, name: &str, edit: impl FnOnce(&mut [f32])) -> &mut Self {
        let stored = self.merged.weights.get_mut(name).unwrap();
        let mut values = stored.values();
        edit(&mut values);
        *stored = Stored::new(Dtype::F32, &stored.shape.clone(), &values);
        self
    }

    pub fn expect_added(&mut self, name: &str, delta: &[f32], scaling: f32) -> &mut Self {
        self.expect(name, |values| {
            assert_eq!(values.len(), delta.len());
            values.iter_mut().zip(delta).for_each(|(value, delta)| *value += scaling * delta);
        })
    }

    /// Stores A and B under these two names, and returns B·A.
    pub fn factors(&mut self, names: [String; 2], [outputs, rank, inputs]: [usize; 3]) -> Vec<f32> {
        let a = self.draw(&names[0], &[rank, inputs]);
        product(&self.draw(&names[1], &[outputs, rank]), &a, rank)
    }

    pub fn lora(&mut self, module: &str, sizes: [usize; 3]) -> Vec<f32> {
        self.factors(["A", "B"].map(|factor| format!("{module}.lora_{factor}.weight")), sizes)
    }

    /// Adapts a linear layer.
    pub fn linear(&mut self, module: &str, rank: usize, scaling: f32) -> &mut Self {
        let name = format!("{module}.weight");
        let shape = self.merged.weights[&name].shape.clone();
        let delta = self.lora(module, [shape[0], rank, shape[1]]);
        self.expect_added(&name, &delta, scaling)
    }

    /// Saves a whole tensor, which replaces the one called `replaced`.
    pub fn save(&mut self, name: &str, replaced: &str, shape: &[usize]) -> &mut Self {
        self.draw(name, shape);
        self.merged.weights.insert(replaced.into(), self.tensors[name].clone());
        self
    }

    pub fn files(&self) -> [(&'static str, Vec<u8>); 2] {
        let prefixed = |(name, tensor)| (format!("base_model.model.{name}"), tensor);
        let tensors: Weights = self.tensors.clone().into_iter().map(prefixed).collect();
        [
            ("adapter_config.json", self.config.to_string().into()),
            ("adapter_model.safetensors", to_safetensors(&tensors)),
        ]
    }

    pub fn write(&self, project: &Project, folder: &str) {
        for (name, bytes) in self.files() {
            project.write(&format!("{folder}/{name}"), bytes);
        }
    }

    /// A project with the base in `hf/`, and a recipe that names the adapter in `lora/`.
    pub fn project(&self) -> Project {
        let project = self.base.project();
        self.write(project.recipe(with_adapter("'lora'")), "lora");
        project
    }

    /// The base with the adapter converts to exactly what the merged checkpoint does.
    #[track_caller]
    pub fn merges_exactly(&self) {
        assert!(self.project().converted() == self.merged.project().converted());
    }
}
