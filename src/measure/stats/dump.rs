//! `dump`: the measured tensors as F32 in a safetensors file. NaN and infinity are kept.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::flow::{Content, Destination, Job, Output, Sink, Tile};
use crate::format::safetensors::{Dtype, Header};
use crate::model::Tensor;

pub(crate) fn output(path: &str, tensors: &[&Tensor]) -> Output {
    let listed = tensors.iter().map(|it| (it.name.clone(), it.shape().clone(), Dtype::F32));
    let header = Header::lay_out(Default::default(), [Vec::from_iter(listed)]);
    let destination = Destination::default();
    let jobs = tensors.iter().zip(&header.tensors).map(|(tensor, info)| {
        let sink = WriteValues { destination: destination.clone(), offset: info.offset };
        Job::new(&tensor.name, vec![tensor.node.clone()], Arc::new(sink))
    });
    Output {
        path: Some(path.into()),
        content: Content::Report,
        jobs: jobs.collect(),
        destination,
        finish: Box::new(move |file| file.write_at(0, &header.to_bytes())),
    }
}

struct WriteValues {
    destination: Destination,
    offset: usize,
}

impl Sink for WriteValues {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        let offset = self.offset + rows.start * tiles[0].width() * size_of::<f32>();
        self.destination.write_at(offset as u64, bytemuck::cast_slice(tiles[0].values()))
    }
}
