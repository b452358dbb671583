//! Draft (MTP) layers, which predict further tokens for speculative decoding.

use super::config::Config;
use super::{Architecture, Checkpoint, ReleasePart};
use crate::error::{Result, fault};
use crate::nn::{Drafts, Kind, Layer, Module, Norm, Param};

/// How many are converted. Only the tensors tell, since transformers does not save them.
pub(super) fn count(
    architecture: &Architecture,
    config: &Config,
    checkpoint: &Checkpoint<'_>,
) -> Result<usize> {
    let has = |part: &str| checkpoint.tensors.keys().any(|name| name.contains(part));
    let is_wanted = checkpoint.part == ReleasePart::Mtp;
    let count = match (architecture.draft, architecture.naming.drafts) {
        (None, _) if is_wanted => {
            return Err(fault!("llama.cpp has no draft layers for `{}`", architecture.name));
        }
        (None, _) => 0,
        (_, Drafts::Trailing) => {
            (config.layers()?..).take_while(|layer| has(&format!("layers.{layer}.enorm."))).count()
        }
        (_, Drafts::Under(prefix)) => has(prefix).into(),
        (_, Drafts::Apart(prefix)) => (is_wanted && has(prefix)).into(),
    };
    if is_wanted && count == 0 {
        let fault = fault!("the checkpoint has no draft layers");
        return Err(fault.hint("transformers drops them when it saves: load the published model"));
    }
    Ok(count)
}

/// The block's tensors, and those that join the next token's embedding to the last states, which
/// are `width` wide.
pub(super) fn joining(layer: Layer<'_>, block: &dyn Module, width: usize) -> Vec<Param> {
    let embedding = layer.stream_norm("nextn.enorm", "enorm");
    let states = Norm::new(layer, "nextn.hnorm", "hnorm", width);
    let joint = layer.matrix("nextn.eh_proj", "eh_proj", &[layer.n_embd, 2 * layer.n_embd]);
    let params = [block.params(), embedding.params(), states.params(), vec![&joint]].concat();
    params.into_iter().cloned().collect()
}

/// The same with the layer's own final norm, embedding and head, where it has those.
pub(super) fn params(layer: Layer<'_>, block: &dyn Module) -> Vec<Param> {
    let (norm, table) = (
        layer.stream_norm("nextn.shared_head_norm", "shared_head.norm"),
        [layer.n_vocab, layer.n_embd],
    );
    let own = norm.params().into_iter().cloned().chain([
        layer.param(Kind::Table, "nextn.embed_tokens", "embed_tokens", &table),
        layer.matrix("nextn.shared_head_head", "shared_head.head", &table),
    ]);
    joining(layer, block, layer.n_embd).into_iter().chain(own.map(Param::optional)).collect()
}
