//! A checkpoint's output head: tied, stored twice, stored in the embedding's place, or absent.

use super::tensors::Converter;
use crate::arch::config::{TEXT_TIED, TIED};
use crate::error::{Result, fault};
use crate::flow::Node;
use crate::model::Tensor;
use crate::nn::{Presence, Tower};

impl Converter<'_> {
    /// transformers 4 and 5 differ in which of a wrapper's two flags counts.
    fn may_be_tied(&self) -> Result<bool> {
        Ok(self.config.flag(TIED)? || self.config.flag(TEXT_TIED)?)
    }

    /// safetensors keeps one of two tied tensors, and that may be the head.
    pub fn find_tied_embedding(&mut self, tower: &Tower) -> Result<()> {
        if self.may_be_tied()?
            && self.find(&tower.embedding).is_none()
            && let Some(head) = self.find(&tower.head)
            && let Some(node) = self.parts.remove(&head.name)
        {
            self.parts.insert(format!("{}{}", self.prefix, tower.embedding.source_name()), node);
        }
        Ok(())
    }

    /// Converts the head. If it is tied and llama.cpp needs one anyway, returns a copy to add.
    pub fn head(&mut self, tower: &Tower) -> Result<Option<Tensor>> {
        let (tied, head) = (self.config.flag(TIED)?, &tower.head);
        match self.find(head) {
            Some(source) => {
                self.convert(head)?;
                self.drop_needless_head(tower, tied, &source.name)?;
            }
            None if self.may_be_tied()? || self.has_no_head() || tower.pooling.is_some() => {}
            None => {
                let (name, hint) = (head.source_name(), "if the embedding is the head too");
                let fault =
                    fault!("config.json says that the head is not tied, but `{name}` is absent");
                return Err(fault.hint(format!("{hint}, set `{TIED}` to true")));
            }
        }
        let needs_copy = head.presence == Presence::Required && !self.made.contains_key(&head.name);
        let embedding = self.made.get(&tower.embedding.name).filter(|_| needs_copy);
        Ok(embedding.map(|embedding| Tensor::new(&head.name, embedding.loaded.clone())))
    }

    /// Whether it is an embedding model, or a trunk such as `MistralModel`.
    fn has_no_head(&self) -> bool {
        let is_trunk = |class: &str| class.ends_with("Model") && !class.ends_with("HeadModel");
        self.config.class().is_some_and(is_trunk) || self.model.setting("pooling_type").is_some()
    }

    /// transformers keeps a head that differs from the embedding, even if the config ties them.
    fn drop_needless_head(&mut self, tower: &Tower, tied: bool, name: &str) -> Result<()> {
        let presence = tower.head.presence;
        let [head, embedding] = [&tower.head, &tower.embedding].map(|it| self.made.get(&it.name));
        let (Some(head), Some(embedding)) = (head, embedding) else { return Ok(()) };
        if presence == Presence::Required || presence == Presence::Optional && !tied {
            return Ok(());
        }
        if are_equal(&head.loaded, &embedding.loaded)? {
            self.made.remove(&tower.head.name);
        } else if presence == Presence::Never {
            let fault = fault!(
                "`{TIED}`: the head `{name}` differs from the embedding, and llama.cpp always takes \
                 the embedding for this architecture"
            );
            self.model.differ(TIED, fault);
            self.made.remove(&tower.head.name);
        } else {
            self.warnings.push(fault!(
                "config.json says that the head is tied, but `{name}` differs from the embedding, \
                 so both are kept"
            ));
        }
        Ok(())
    }
}

/// Compares two stored matrices of one shape a piece at a time, so that memory stays bounded.
fn are_equal(one: &Node, other: &Node) -> Result<bool> {
    const PIECE_BYTES: usize = 4 << 20;
    let (rows, step) = (one.shape().rows(), PIECE_BYTES.div_ceil(one.row_bytes()));
    let reads = [one.root().1, other.root().1];
    for start in (0..rows).step_by(step) {
        let piece = start..rows.min(start + step);
        let (one, other) = (reads[0].tile(piece.clone())?, reads[1].tile(piece.clone())?);
        let same_bytes = one.encoding() == other.encoding() && one.bytes() == other.bytes();
        if !same_bytes && one.values() != other.values() {
            return Ok(false);
        }
        for extent in reads.iter().flat_map(|read| read.extents(piece.clone())) {
            extent.file.release(extent.range);
        }
    }
    Ok(true)
}
