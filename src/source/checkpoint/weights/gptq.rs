//! GPTQ and AWQ: `qweight`, `qzeros` and `scales`, each stored with the outputs along its rows.

use std::ops::Range;

use serde_json::Value;

use super::fields::{Axis, Order, Packing};
use super::inventory::{Inventory, Unpacked};
use super::method::Method;
use super::scaled::{ALL, Scaled};
use crate::error::{Result, fault};
use crate::flow::{Extent, Node, Read, Tile};
use crate::format::safetensors::Dtype;
use crate::source::weight_file::Stored;
use crate::tensor::Shape;

const GPTQ_BITS: [usize; 4] = [2, 3, 4, 8];

pub(super) struct Settings {
    /// Absent where it differs from module to module.
    bits: Option<usize>,
    /// The inputs that share a scale.
    group: usize,
    /// The axis along which `qweight` is packed.
    along: Axis,
    order: Order,
    /// What must be added to a stored zero point. Absent if none is stored.
    zero_offset: Option<i16>,
    needs_groups: bool,
}

impl Settings {
    pub fn gptq(method: &Method) -> Result<Self> {
        let keys = &method.keys;
        let zero_offset = match format(keys, "checkpoint_format").as_deref() {
            None | Some("gptq") => 1,
            Some("gptq_v2") => 0,
            Some(other) => return Err(method.refusal(&format!("its format is `{other}`"))),
        };
        let is_mixed = keys["dynamic"].as_object().is_some_and(|rules| !rules.is_empty());
        Ok(Self {
            bits: Some(bits(method, &GPTQ_BITS)?).filter(|_| !is_mixed),
            group: group(keys)?,
            along: Axis::Inputs,
            order: Order::Dense,
            zero_offset: Some(zero_offset),
            needs_groups: is_mixed || keys["desc_act"] == true,
        })
    }

    pub fn awq(method: &Method) -> Result<Self> {
        let keys = &method.keys;
        let backend = keys["backend"].as_str().filter(|&backend| backend == "llm-awq");
        let packing = backend.map(Into::into).or_else(|| format(keys, "version"));
        if let Some(other) = packing.filter(|packing| packing != "gemm") {
            return Err(method.refusal(&format!("its packing is `{other}`, not `gemm`")));
        }
        Ok(Self {
            bits: Some(bits(method, &[4])?),
            group: group(keys)?,
            along: Axis::Outputs,
            order: Order::EvensFirst,
            zero_offset: (keys["zero_point"] != false).then_some(0),
            needs_groups: false,
        })
    }

    pub fn unpack(&self, tensors: &mut Inventory<'_>, codes: &Stored) -> Unpacked {
        let Some(module) = codes.info.name.strip_suffix(".qweight") else { return Ok(None) };
        let name = |part: &str| format!("{module}.{part}");
        let scale = tensors.require(&name("scales"))?;
        let zeros = self.zero_offset.map(|_| tensors.require(&name("qzeros"))).transpose()?;
        let table = match self.needs_groups {
            true => Some(tensors.require(&name("g_idx"))?),
            false => tensors.take(&name("g_idx")),
        };
        let (&[height @ (1..), _], &[groups @ (1..), outputs @ (1..)]) =
            (codes.info.shape.extents(), scale.info.shape.extents())
        else {
            let (codes, scales) = (&codes.info.shape, &scale.info.shape);
            return Err(fault!("is {codes} with scales of {scales}, but both must be matrices"));
        };
        let by_zeros = zeros.map(|zeros| zeros.info.shape.width() * 32 / outputs);
        let bits = self.bits.or(by_zeros.filter(|bits| GPTQ_BITS.contains(bits)));
        let bits = bits.ok_or_else(|| fault!("has zero points of none of {GPTQ_BITS:?} bits"))?;
        let inputs = match (table, self.along) {
            (Some(table), _) => table.info.shape.elements().max(1),
            (None, Axis::Inputs) => height * 32 / bits,
            (None, Axis::Outputs) => height,
        };
        let packing = |along| Packing { bits, along, transposed: true, order: self.order };
        let middle = if zeros.is_some() { 0 } else { 1 << (bits - 1) };
        let shape = Shape::new(vec![outputs, inputs])?;
        let codes = packing(self.along).unpack(codes, shape, |code| code - middle)?;

        let group = if self.bits.is_some() { self.group } else { inputs.div_ceil(groups) };
        if inputs.div_ceil(group) != groups {
            let (wanted, name) = (inputs.div_ceil(group), &scale.info.name);
            return Err(fault!(
                "has {inputs} inputs, so `{name}` needs {wanted} rows, not {groups}"
            ));
        }
        let mut scaled = Scaled::new(codes, transposed(scale)?, [1, group]);
        if let Some((zeros, offset)) = zeros.zip(self.zero_offset) {
            // GPTQ's first format stores zero − 1, and so 0 as the largest code.
            let zero = |code| (code + offset) % (1 << bits);
            scaled.zeros =
                Some(packing(Axis::Outputs).unpack(zeros, scaled.grid().clone(), zero)?);
        }
        table.map_or(Ok(()), |table| scaled.regroup(table))?;
        Ok(Some((name("weight"), scaled.node())))
    }
}

/// As in transformers, the key's older name wins over `format`.
fn format(keys: &Value, older: &str) -> Option<String> {
    keys[older].as_str().or(keys["format"].as_str()).map(str::to_lowercase)
}

fn bits(method: &Method, known: &[usize]) -> Result<usize> {
    let stated = &method.keys["bits"];
    let bits = known.iter().copied().find(|&bits| *stated == bits);
    bits.ok_or_else(|| method.refusal(&format!("`bits` is {stated}, not one of {known:?}")))
}

fn group(keys: &Value) -> Result<usize> {
    match (&keys["group_size"], keys["group_size"].as_i64()) {
        (Value::Null, _) => Ok(128),
        (_, Some(-1)) => Ok(ALL),
        (_, Some(size @ 1..)) => Ok(size as usize),
        (other, _) => Err(fault!("config.json: `group_size` is {other}, not -1 or a count")),
    }
}

/// The scales `[groups, outputs]` as `[outputs, groups]`.
fn transposed(scale: &Stored) -> Result<Node> {
    let (dtype, shape) = (scale.info.dtype, &scale.info.shape);
    let is_float = matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16);
    let stored = scale.node().filter(|_| is_float);
    let stored = stored.ok_or_else(|| fault!("has scales of the type {dtype}, not of floats"))?;
    let shape = Shape::new(vec![shape.width(), shape.rows()])?;
    Ok(Node::read(shape, stored.encoding(), Transposed(stored)))
}

struct Transposed(Node);

impl Read for Transposed {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let (encoding, height) = (self.0.encoding(), self.0.shape().rows());
        let (stored, size) = (self.0.root().1.tile(0..height)?, encoding.row_bytes(1));
        let mut bytes = Vec::with_capacity(rows.len() * height * size);
        for column in rows {
            for line in stored.bytes().chunks(self.0.row_bytes()) {
                bytes.extend_from_slice(&line[column * size..][..size]);
            }
        }
        Ok(Tile::encoded(encoding, height, bytes))
    }

    fn extents(&self, _: Range<usize>) -> Vec<Extent> {
        self.0.root().1.extents(0..self.0.shape().rows())
    }
}
