//! Work on a whole model, such as running it. Its result is kept on disk, and made only once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Fact, Job};
use crate::error::{Fault, Result, fault};
use crate::format::InputFile;

const RESULT: &str = "result.json";

/// What the planner knows of a task.
pub(crate) struct Errand {
    /// Its folder's name, which changes with anything that its result depends on.
    pub name: String,
    pub needs: Vec<Job>,
    /// Rough nanoseconds on one thread.
    pub cost: f64,
    /// Rough bytes.
    pub memory: usize,
}

/// It has all the threads to itself.
pub(crate) trait Task: Send + Sync {
    fn errand(&self) -> &Errand;

    /// Fills the workshop's folder.
    fn run(&self, workshop: &Workshop<'_>) -> Result<()>;

    /// Takes up its result from among the kept ones, and says whether it has one now.
    fn recall(&self, kept: &Path) -> bool;

    fn is_done(&self) -> bool;
}

pub(crate) struct Workshop<'a> {
    pub folder: &'a Path,
    /// Is told the fraction that is done, and fails if the run is to stop.
    pub progress: &'a (dyn Fn(f64) -> Result<()> + Sync),
    /// Tells the user something.
    pub note: &'a (dyn Fn(&str) + Sync),
}

impl Workshop<'_> {
    /// Writes a file for [`Kept::floats`] to open.
    pub fn keep<'a>(&self, name: &str, parts: impl IntoIterator<Item = &'a [f32]>) -> Result<()> {
        self.write(name, parts.into_iter().map(bytemuck::cast_slice))
    }

    /// Reads a file that it wrote, and removes it.
    pub fn take_back(&self, name: &str) -> Result<Vec<f32>> {
        let path = self.folder.join(name);
        let bytes = fs::read(&path).and_then(|bytes| fs::remove_file(&path).map(|()| bytes));
        Ok(bytemuck::pod_collect_to_vec(&bytes.map_err(|cause| Fault::io("read", &path, cause))?))
    }

    fn write<'a>(&self, name: &str, mut parts: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let path = self.folder.join(name);
        let mut write = || -> io::Result<()> {
            let mut file = BufWriter::with_capacity(1 << 20, File::create(&path)?);
            parts.try_for_each(|part| file.write_all(part))?;
            file.flush()
        };
        write().map_err(|cause| Fault::io("write", &path, cause))
    }
}

/// A task's result, and the files that it left.
pub(crate) struct Kept<T> {
    pub value: T,
    folder: PathBuf,
    /// A file stays mapped only while it is in use, so that memory does not grow with the model.
    mapped: Mutex<BTreeMap<String, Weak<InputFile>>>,
}

pub(crate) struct Floats(Arc<InputFile>);

impl Floats {
    pub fn get(&self) -> &[f32] {
        bytemuck::cast_slice(self.0.bytes())
    }
}

impl<T> Kept<T> {
    pub fn floats(&self, name: &str, count: usize) -> Result<Floats> {
        let path = self.folder.join(name);
        let mut mapped = self.mapped.lock().expect("opening a file does not panic");
        let file = mapped.get(name).and_then(Weak::upgrade).or_else(|| InputFile::open(&path).ok());
        let file = file.filter(|file| file.bytes().len() == count * size_of::<f32>());
        let file = file.ok_or_else(|| {
            fault!("{} is missing or cut short", path.display()).hint(format!(
                "remove {}, and the next run measures it again",
                self.folder.display()
            ))
        })?;
        mapped.insert(name.into(), Arc::downgrade(&file));
        Ok(Floats(file))
    }
}

struct Keeper<T, F> {
    errand: Errand,
    work: F,
    kept: OnceLock<Arc<Kept<T>>>,
}

impl<T, F> Task for Keeper<T, F>
where
    T: Serialize + DeserializeOwned + Send + Sync,
    F: Fn(&Workshop<'_>) -> Result<T> + Send + Sync,
{
    fn errand(&self) -> &Errand {
        &self.errand
    }

    fn run(&self, workshop: &Workshop<'_>) -> Result<()> {
        let json = serde_json::to_vec(&(self.work)(workshop)?).expect("a result is plain data");
        workshop.write(RESULT, [&json[..]].into_iter())
    }

    fn recall(&self, kept: &Path) -> bool {
        let folder = kept.join(&self.errand.name);
        if !self.is_done()
            && let Ok(json) = fs::read(folder.join(RESULT))
            && let Ok(value) = serde_json::from_slice(&json)
        {
            let _ = self.kept.set(Arc::new(Kept { value, folder, mapped: Mutex::default() }));
        }
        self.is_done()
    }

    fn is_done(&self) -> bool {
        self.kept.get().is_some()
    }
}

/// The fact that a task leaves.
pub(crate) type Measurement<T> = Fact<Arc<Kept<T>>>;

impl Errand {
    pub fn task<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        self,
        work: impl Fn(&Workshop<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Measurement<T> {
        let keeper = Arc::new(Keeper { errand: self, work, kept: OnceLock::new() });
        Fact::after(vec![Job::of_task(keeper.clone())], move || {
            keeper.kept.get().expect("a task runs before what needs it").clone()
        })
    }
}
