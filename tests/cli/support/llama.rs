//! A tiny seeded model of the llama architecture, and importance for it.

use super::{Gguf, Random, Tensor, Value, kind};

/// Adjust it with `Llama { width: 288, ..Llama::TINY }`.
#[derive(Clone, Copy)]
pub struct Llama {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub vocabulary: usize,
    /// With 0, the feed-forward layers are dense.
    pub experts: usize,
    pub tied: bool,
    /// The type of the matrices: F32, F16 or BF16.
    pub kind: u32,
    pub seed: u64,
}

impl Llama {
    /// Every row is 256 wide, so no type falls back.
    pub const TINY: Self = Self {
        layers: 2,
        width: 256,
        ffn_width: 256,
        heads: 4,
        kv_heads: 2,
        vocabulary: 64,
        experts: 0,
        tied: false,
        kind: kind::BF16,
        seed: 1,
    };

    /// Its tokens are three control tokens and the 256 bytes, so it can read any text.
    pub const READER: Self = Self { vocabulary: 259, ..Self::TINY };

    pub fn build(self) -> Gguf {
        let mut random = Random(self.seed);
        let mut model = self.metadata();
        for (name, shape) in self.shapes() {
            let mut values = random.weights(shape.iter().product(), 0.05);
            if shape.len() == 1 {
                values.iter_mut().for_each(|gain| *gain += 1.0);
            }
            let small = shape.len() == 1 || name.contains("ffn_gate_inp");
            let kind = if small { kind::F32 } else { self.kind };
            model.tensors.push(Tensor::new(&format!("{name}.weight"), &shape, kind, &values));
        }
        model
    }

    fn shapes(self) -> Vec<(String, Vec<usize>)> {
        let Self { width, ffn_width, vocabulary, experts, .. } = self;
        let kv_width = width / self.heads * self.kv_heads;
        let mut layer = vec![
            ("attn_norm".to_owned(), vec![width]),
            ("attn_q".into(), vec![width, width]),
            ("attn_k".into(), vec![kv_width, width]),
            ("attn_v".into(), vec![kv_width, width]),
            ("attn_output".into(), vec![width, width]),
            ("ffn_norm".into(), vec![width]),
        ];
        layer.extend((experts > 0).then(|| ("ffn_gate_inp".into(), vec![experts, width])));
        for (name, rows, columns) in
            [("gate", ffn_width, width), ("up", ffn_width, width), ("down", width, ffn_width)]
        {
            layer.push(match experts {
                0 => (format!("ffn_{name}"), vec![rows, columns]),
                _ => (format!("ffn_{name}_exps"), vec![experts, rows, columns]),
            });
        }
        let mut shapes = vec![("token_embd".to_owned(), vec![vocabulary, width])];
        for index in 0..self.layers {
            let named = layer.iter().cloned();
            shapes.extend(named.map(|(name, shape)| (format!("blk.{index}.{name}"), shape)));
        }
        shapes.push(("output_norm".into(), vec![width]));
        shapes.extend((!self.tied).then(|| ("output".into(), vec![vocabulary, width])));
        shapes
    }

    fn metadata(self) -> Gguf {
        let mut model = Gguf::default();
        let file_type = if self.kind == kind::BF16 { 32 } else { self.kind };
        model
            .set("general.architecture", "llama")
            .set("general.name", "Tiny")
            .set("general.file_type", Value::U32(file_type));
        let sizes = [
            ("block_count", self.layers),
            ("context_length", 128),
            ("embedding_length", self.width),
            ("feed_forward_length", self.ffn_width),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("rope.dimension_count", self.width / self.heads),
            ("vocab_size", self.vocabulary),
            ("expert_count", self.experts),
            ("expert_used_count", self.experts.min(2)),
        ];
        for (key, size) in sizes.into_iter().filter(|(_, size)| *size > 0) {
            model.set(&format!("llama.{key}"), Value::U32(size as u32));
        }
        let tokens = (0..self.vocabulary).map(|id| match id.checked_sub(3) {
            Some(byte @ ..256) if self.vocabulary >= Self::READER.vocabulary => {
                Value::String(format!("<0x{byte:02X}>"))
            }
            _ => Value::String(format!("<{id}>")),
        });
        model
            .set("llama.attention.layer_norm_rms_epsilon", Value::F32(1e-5))
            .set("tokenizer.ggml.model", "llama")
            .set("tokenizer.ggml.tokens", Value::Array(tokens.collect()));
        model
    }
}

/// What llama-imatrix would write for a model: `NAME.in_sum2` and `NAME.counts` for each matrix of
/// its layers. A few channels matter far more than the rest, and matrices with one input agree.
pub fn imatrix_for(model: &Gguf) -> Gguf {
    const TOKENS: f32 = 1024.0;
    let mut imatrix = Gguf::default();
    imatrix
        .set("general.type", "imatrix")
        .set("imatrix.datasets", Value::Array(vec!["/data/calibration.txt".into()]))
        .set("imatrix.chunk_count", Value::U32(2))
        .set("imatrix.chunk_size", Value::U32(512));
    for Tensor { name, shape, .. } in &model.tensors {
        let (true, [stacked @ .., _, width]) = (name.starts_with("blk."), &shape[..]) else {
            continue;
        };
        let experts = stacked.iter().product();
        let input = name.replace("attn_k", "attn_q").replace("attn_v", "attn_q");
        let mut random = Random(input.replace("ffn_up", "ffn_gate").bytes().map(u64::from).sum());
        let root = |_| 0.25 / (0.05 + random.uniform());
        let sums: Vec<_> = (0..experts * width).map(root).map(|rms| rms * rms * TOKENS).collect();
        imatrix.tensors.extend([
            Tensor::new(&format!("{name}.in_sum2"), &[experts, *width], kind::F32, &sums),
            Tensor::new(
                &format!("{name}.counts"),
                &[experts, 1],
                kind::F32,
                &vec![TOKENS; experts],
            ),
        ]);
    }
    imatrix
}
