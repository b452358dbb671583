//! A whole model, validated: its graph, its weight file and the tensors in them.

use std::ops::Range;
use std::sync::Arc;

use super::convolution::Convolution;
use super::schema::{blob, net, op, subgraph};
use super::tree::{self, Field, Table};
use crate::error::{Fault, Result, fault};
use crate::format::{Extent, InputFile};
use crate::tensor::Shape;

pub(crate) struct Net {
    pub(super) file: Arc<InputFile>,
    pub(super) weight_file: Option<Arc<InputFile>>,
    pub(super) root: Table,
    /// The first thing in the graph that the schema does not describe.
    pub(super) unknown: Option<String>,
    pub convolutions: Vec<Convolution>,
    pub constants: Vec<Constant>,
    /// The convolutions whose weights stay as they are, each with the reason.
    pub passed_over: Vec<(String, &'static str)>,
    /// Whether MNN's LLM engine reads a tied embedding from the weight file, at offsets that its
    /// llm_config.json records.
    pub has_tied_embedding: bool,
}

/// A constant F32 matrix, such as an embedding table.
pub(crate) struct Constant {
    pub op: String,
    pub shape: Shape,
    pub data: Extent,
    /// Whether it lies in the weight file.
    pub external: bool,
}

impl Net {
    /// `open_weights` is called if the graph refers to a weight file.
    pub fn read(
        file: &Arc<InputFile>,
        open_weights: impl FnOnce() -> Result<Arc<InputFile>>,
    ) -> Result<Self> {
        let about_file = |fault: Fault| fault.about(file.path().display());
        let (root, unknown) = graph(file).map_err(about_file)?;
        let ranges = externals(&root).into_iter().map(|numbers| external_range(numbers.bytes()));
        let end = ranges.into_iter().try_fold(None, |end, range| Ok(end.max(Some(range?.end))));
        let weight_file = match end.map_err(about_file)? {
            Some(end) => Some(long_enough(open_weights()?, end)?),
            None => None,
        };
        let (convolutions, constants, passed_over, has_tied_embedding) = Default::default();
        let file = file.clone();
        let mut net = Self {
            file,
            weight_file,
            root,
            unknown,
            convolutions,
            constants,
            passed_over,
            has_tied_embedding,
        };
        net.find_tensors().map_err(about_file)?;
        Ok(net)
    }

    pub fn has_weight_file(&self) -> bool {
        self.weight_file.is_some()
    }

    fn find_tensors(&mut self) -> Result<()> {
        let subgraphs = self.root.tables(net::SUBGRAPHS).flat_map(|sub| sub.tables(subgraph::OPS));
        for op in self.root.tables(net::OPS).chain(subgraphs) {
            let Some(main) = op.table(op::MAIN) else { continue };
            let name = op.data(op::NAME).map_or(&[][..], Extent::bytes);
            let name = String::from_utf8_lossy(name).into_owned();
            let weight_file = self.weight_file.as_ref();
            match main.name {
                "Convolution2D" => match Convolution::read(&name, op, main, weight_file) {
                    Ok(Ok(convolution)) => self.convolutions.push(convolution),
                    Ok(Err(reason)) => self.passed_over.push((name, reason)),
                    Err(fault) => return Err(fault.about(format_args!("op `{name}`"))),
                },
                "Blob" if !has_own_file(op) => {
                    self.constants.extend(constant(name, main, weight_file))
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn graph(file: &Arc<InputFile>) -> Result<(Table, Option<String>)> {
    if file.bytes().is_empty() {
        return Err(fault!("the file is empty: an incomplete download or write"));
    }
    let (root, unknown) = tree::parse(file)?;
    if root.tables(net::OPS).next().is_none() {
        return Err(fault!("the file is corrupt or not an MNN model: it holds no ops"));
    }
    Ok((root, unknown))
}

fn long_enough(file: Arc<InputFile>, end: usize) -> Result<Arc<InputFile>> {
    let (path, bytes) = (file.path().display(), file.bytes().len());
    if bytes < end {
        return Err(fault!(
            "{path} is cut short, or belongs to another model: it has {bytes} bytes, but the \
             weights end at {end}"
        ));
    }
    Ok(file)
}

fn constant(op: String, blob: &Table, weight_file: Option<&Arc<InputFile>>) -> Option<Constant> {
    const FLOAT: i32 = 1;
    let extents = blob.data(blob::DIMS)?.bytes().as_chunks().0.iter();
    let extents = extents.map(|&extent| i32::from_le_bytes(extent).try_into().ok());
    let shape = Shape::new(extents.collect::<Option<_>>()?).ok()?;
    let outside = external_parts(blob.data(blob::EXTERNAL), weight_file).into_iter().next();
    let (external, data) = (outside.is_some(), outside.or(blob.data(blob::FLOATS).cloned())?);
    let is_matrix = shape.rows() > 1 && shape.width() > 1;
    let is_float = blob.word(blob::DATA_TYPE).unwrap_or(FLOAT) == FLOAT;
    (is_matrix && is_float && data.range.len() == 4 * shape.elements()).then_some(Constant {
        op,
        shape,
        data,
        external,
    })
}

/// Whether the op has an `externalPath`: a weight file of its own, which pipe leaves alone.
pub(super) fn has_own_file(table: &Table) -> bool {
    table.name == "Op" && table.data(op::EXTERNAL_PATH).is_some()
}

/// MNN ignores a vector that lacks an offset and a length.
pub(super) fn is_in_use(external: &Extent) -> bool {
    external.range.len() >= 16
}

/// Every `external` vector under a table that refers to the weight file.
pub(super) fn externals(table: &Table) -> Vec<&Extent> {
    fn of_field(field: &Field) -> Vec<&Extent> {
        match field {
            Field::External(numbers) if is_in_use(numbers) => vec![numbers],
            Field::Table(table) => externals(table),
            Field::List(items) => items.iter().flat_map(of_field).collect(),
            _ => Vec::new(),
        }
    }
    let fields = table.fields.iter().filter(|_| !has_own_file(table));
    fields.flat_map(|(_, field)| of_field(field)).collect()
}

fn numbers(bytes: &[u8]) -> impl Iterator<Item = i64> {
    bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes)
}

/// An `external` vector is an offset, then the lengths of parts that lie back to back.
pub(super) fn external_range(external: &[u8]) -> Result<Range<usize>> {
    let add = |sum: usize, number: i64| sum.checked_add(number.try_into().ok()?);
    let (start, end) =
        (numbers(external).take(1).try_fold(0, add), numbers(external).try_fold(0, add));
    let range = start.zip(end).map(|(start, end)| start..end);
    range.ok_or_else(|| fault!("the file is corrupt: a range of its weight file is negative"))
}

/// The parts of a vector whose range has been checked.
pub(super) fn external_parts(
    external: Option<&Extent>,
    weight_file: Option<&Arc<InputFile>>,
) -> Vec<Extent> {
    let (Some(external), Some(file)) = (external, weight_file) else { return Vec::new() };
    let mut numbers = numbers(external.bytes()).map(|number| number as usize);
    let mut end = numbers.next().unwrap_or(0);
    let part = |length| {
        end += length;
        Extent { file: file.clone(), range: end - length..end }
    };
    numbers.map(part).collect()
}
