//! Packs random matrices in each vendor's way, and reads them back from a file.

mod floats;
mod integers;

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde_json::Value;

use super::method::Method;
use super::quantization;
use crate::flow::Node;
use crate::format::safetensors::{Dtype, Header};
use crate::numeric::random::Random;
use crate::source::Folder;
use crate::tensor::Shape;

/// Tensors' types, extents and bytes, by name.
#[derive(Default)]
struct File(BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl File {
    fn add<T: bytemuck::Pod>(&mut self, name: &str, dtype: Dtype, extents: &[usize], data: &[T]) {
        self.0.insert(name.into(), (dtype, extents.into(), bytemuck::cast_slice(data).into()));
    }

    /// The file, and the length of its header.
    fn bytes(&self) -> (Vec<u8>, usize) {
        let entries = self.0.iter().map(|(name, (dtype, extents, _))| {
            (name.clone(), Shape::new(extents.clone()).unwrap(), *dtype)
        });
        let header = Header::lay_out(BTreeMap::new(), [Vec::from_iter(entries)]);
        let mut bytes = header.to_bytes();
        let start = bytes.len();
        bytes.resize(header.file_bytes(), 0);
        for info in &header.tensors {
            bytes[info.offset..][..info.bytes()].copy_from_slice(&self.0[&info.name].2);
        }
        (bytes, start)
    }

    /// The file holds one matrix, of these values. Any rows of it read right, also when all the
    /// bytes outside their extents have changed.
    #[track_caller]
    fn check(&self, keys: &Value, name: &str, extents: &[usize], expected: &[f32]) -> Node {
        let (bytes, start) = self.bytes();
        let nodes = read(&bytes, keys);
        assert_eq!(Vec::from_iter(nodes.keys()), [name]);
        let (node, mut random) = (&nodes[name], Random::new(bytes.len() as u64));
        assert_eq!(node.shape().extents(), extents);
        assert!(node.maps().next().is_none());
        let (height, width) = (node.shape().rows(), node.shape().width());
        assert!(node.root().1.tile(0..height).unwrap().values() == expected, "{keys}");
        for _ in 0..3 {
            let first = below(&mut random, height);
            let rows = first..first + 1 + below(&mut random, height - first);
            let mut changed: Vec<_> = bytes.iter().map(|byte| !byte).collect();
            let shapes = self.0.keys().filter(|name| name.ends_with("_shape"));
            let file = node.root().1.extents(rows.clone());
            let header = Header::read(&*file[0].file).unwrap();
            let planned = shapes.flat_map(|name| header.tensors.iter().find(|it| it.name == *name));
            let planned = planned.map(|info| info.offset..info.offset + info.bytes());
            let kept = file.iter().map(|extent| extent.range.clone()).chain(planned);
            for range in kept.chain(std::iter::once(0..start)) {
                changed[range.clone()].copy_from_slice(&bytes[range]);
            }
            let changed = read(&changed, keys);
            let tile = changed[name].root().1.tile(rows.clone()).unwrap();
            assert!(tile.values() == &expected[first * width..rows.end * width], "{keys} {rows:?}");
        }
        node.clone()
    }
}

fn read(bytes: &[u8], keys: &Value) -> IndexMap<String, Node> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weights"), bytes).unwrap();
    let file = Folder::local(folder.path()).weight_file("weights").unwrap();
    quantization::unpack(&Vec::from_iter(file.tensors()), &Method::of(keys.clone())).unwrap()
}

fn below(random: &mut Random, limit: usize) -> usize {
    random.next() as usize % limit
}

fn several(random: &mut Random, count: usize, limit: usize) -> Vec<usize> {
    (0..count).map(|_| below(random, limit)).collect()
}

fn transposed<T: Copy>(values: &[T], width: usize) -> Vec<T> {
    (0..width).flat_map(|column| values.chunks(width).map(move |row| row[column])).collect()
}
