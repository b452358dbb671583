//! Tiny Hugging Face checkpoints, and safetensors I/O through the reference implementation.

use std::collections::BTreeMap;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::{Gguf, Project, Random, Tensor, chain, kind};

#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

pub type Weights = BTreeMap<String, Stored>;

const FLOATS: [(Dtype, u32); 3] =
    [(Dtype::F32, kind::F32), (Dtype::F16, kind::F16), (Dtype::BF16, kind::BF16)];

impl Stored {
    pub fn new(dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let (_, kind) = FLOATS.into_iter().find(|pair| pair.0 == dtype).unwrap();
        Self { dtype, shape: shape.into(), data: Tensor::new("", shape, kind, values).data }
    }

    /// BF16, with values that depend on the name.
    pub fn random(name: &str, shape: &[usize]) -> Self {
        let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
        Self::new(Dtype::BF16, shape, &Random(seed).weights(shape.iter().product(), 0.05))
    }

    pub fn values(&self) -> Vec<f32> {
        let (_, kind) = FLOATS.into_iter().find(|pair| pair.0 == self.dtype).unwrap();
        Tensor { name: String::new(), shape: vec![], kind, data: self.data.clone() }.values()
    }
}

pub fn to_safetensors<'a>(weights: impl IntoIterator<Item = (&'a String, &'a Stored)>) -> Vec<u8> {
    let view = |one: &'a Stored| TensorView::new(one.dtype, one.shape.clone(), &one.data).unwrap();
    safetensors::serialize(weights.into_iter().map(|(name, one)| (name, view(one))), None).unwrap()
}

pub fn from_safetensors(file: &[u8]) -> Weights {
    let tensors = SafeTensors::deserialize(file).unwrap().tensors().into_iter();
    let stored = |view: TensorView<'_>| Stored {
        dtype: view.dtype(),
        shape: view.shape().into(),
        data: view.data().into(),
    };
    tensors.map(|(name, view)| (name, stored(view))).collect()
}

/// One layer, 64 wide, with four heads of 16, two key-value heads and 64 tokens.
#[derive(Clone)]
pub struct Checkpoint {
    pub config: Value,
    pub tokenizer: Value,
    pub weights: Weights,
}

impl Checkpoint {
    pub const LAYER: &str = "model.layers.0";

    pub fn llama() -> Self {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "hidden_size": 64, "intermediate_size": 96,
            "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
            "vocab_size": 64, "max_position_embeddings": 128, "tie_word_embeddings": false,
        });
        let mut checkpoint =
            Self { config, tokenizer: Self::tokenizer(64), weights: Weights::new() };
        checkpoint.add("model.embed_tokens.weight", &[64, 64]).add("lm_head.weight", &[64, 64]);
        checkpoint.add("model.norm.weight", &[64]);
        for (name, shape) in [
            ("input_layernorm", &[64][..]),
            ("post_attention_layernorm", &[64]),
            ("self_attn.q_proj", &[64, 64]),
            ("self_attn.k_proj", &[32, 64]),
            ("self_attn.v_proj", &[32, 64]),
            ("self_attn.o_proj", &[64, 64]),
            ("mlp.gate_proj", &[96, 64]),
            ("mlp.up_proj", &[96, 64]),
            ("mlp.down_proj", &[64, 96]),
        ] {
            checkpoint.add(&format!("{}.{name}.weight", Self::LAYER), shape);
        }
        checkpoint
    }

    /// With three experts, as a matrix each or stacked as transformers holds them.
    pub fn mixtral(stacked: bool) -> Self {
        let (mut checkpoint, layer) = (Self::llama(), Self::LAYER);
        checkpoint.config["architectures"] = json!(["MixtralForCausalLM"]);
        checkpoint.config["num_local_experts"] = json!(3);
        checkpoint.weights.retain(|name, _| !name.contains(".mlp."));
        checkpoint.add(&format!("{layer}.block_sparse_moe.gate.weight"), &[3, 64]);
        let (mut gate_up, mut down) = (Vec::new(), Vec::new());
        for expert in 0..3 {
            for (name, shape) in [("w1", [96, 64]), ("w3", [96, 64]), ("w2", [64, 96])] {
                let stack = if name == "w2" { &mut down } else { &mut gate_up };
                let name = format!("{layer}.block_sparse_moe.experts.{expert}.{name}.weight");
                stack.extend(Stored::random(&name, &shape).data);
                if !stacked {
                    checkpoint.add(&name, &shape);
                }
            }
        }
        let stacks = [("gate_up", [3, 192, 64], gate_up), ("down", [3, 64, 96], down)];
        for (name, shape, data) in stacks.into_iter().filter(|_| stacked) {
            let stack = Stored { dtype: Dtype::BF16, shape: shape.into(), data };
            checkpoint.weights.insert(format!("{layer}.mlp.experts.{name}_proj"), stack);
        }
        checkpoint
    }

    pub fn gpt2() -> Self {
        let config = json!({
            "model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 4, "n_positions": 8,
            "vocab_size": 64,
        });
        let mut checkpoint =
            Self { config, tokenizer: Self::tokenizer(64), weights: Weights::new() };
        checkpoint.add("wte.weight", &[64, 64]).add("wpe.weight", &[8, 64]);
        for (name, shape) in [
            ("ln_f", &[64][..]),
            ("h.0.ln_1", &[64]),
            ("h.0.ln_2", &[64]),
            ("h.0.attn.c_attn", &[64, 192]),
            ("h.0.attn.c_proj", &[64, 64]),
            ("h.0.mlp.c_fc", &[64, 256]),
            ("h.0.mlp.c_proj", &[256, 64]),
        ] {
            checkpoint.add(&format!("{name}.weight"), shape);
            checkpoint.add(&format!("{name}.bias"), &shape[shape.len() - 1..]);
        }
        checkpoint
    }

    /// GPT-2's kind, with this many tokens: `t0`, `t1` and so on, then the added `<eos>` and `tool`.
    pub fn tokenizer(tokens: usize) -> Value {
        let vocab: BTreeMap<_, _> = (0..tokens - 2).map(|id| (format!("t{id}"), id)).collect();
        json!({
            "added_tokens": [
                { "id": tokens - 2, "content": "<eos>", "special": true },
                { "id": tokens - 1, "content": "tool", "special": false },
            ],
            "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false },
            "model": { "type": "BPE", "vocab": vocab, "merges": [["t1", "0"], ["t1", "1"]] },
        })
    }

    pub fn add(&mut self, name: &str, shape: &[usize]) -> &mut Self {
        self.weights.insert(name.into(), Stored::random(name, shape));
        self
    }

    pub fn files(&self) -> [(&'static str, Vec<u8>); 3] {
        [
            ("config.json", self.config.to_string().into()),
            ("tokenizer.json", self.tokenizer.to_string().into()),
            ("model.safetensors", to_safetensors(&self.weights)),
        ]
    }

    /// A project with the checkpoint in `hf/`, and a recipe that converts it to `out.gguf`.
    pub fn project(&self) -> Project {
        let project = Project::new();
        for (name, bytes) in self.files() {
            project.write(&format!("hf/{name}"), bytes);
        }
        project.recipe(conversion("hf"));
        project
    }
}

/// A recipe that writes a source to `out.gguf`. Its last table is the `encode` stage.
pub fn conversion(source: &str) -> String {
    let source = format!("source = '{source}'");
    chain(&[("load", &source), ("encode", "format = 'gguf'\npath = 'out.gguf'")])
}

impl Project {
    /// Runs the recipe, and reads `out.gguf` without its record of the inputs' hashes.
    #[track_caller]
    pub fn converted(&self) -> Gguf {
        self.run(&[]).succeeds();
        let mut model = self.gguf("dist/out.gguf");
        model.metadata.shift_remove("pipe.provenance");
        model
    }

    /// The fault is found from headers alone, and a run writes nothing.
    #[track_caller]
    pub fn is_refused(&self, phrases: &[&str]) {
        self.plan(&[]).fails_with(phrases);
        let before = self.files("dist");
        self.run(&[]).fails_with(phrases);
        assert_eq!(self.files("dist"), before);
    }

    pub fn remove(&self, name: &str) -> &Self {
        std::fs::remove_file(self.path(name)).unwrap();
        self
    }
}
