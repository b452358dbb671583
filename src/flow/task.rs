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
pub(crate) struct TaskSpec {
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
    fn spec(&self) -> &TaskSpec;

    /// Fills the context's folder.
    fn run(&self, context: &TaskContext<'_>) -> Result<()>;

    /// Takes up its result from among the kept ones, and says whether it has one now.
    fn load(&self, cache: &Path) -> bool;

    fn is_done(&self) -> bool;
}

pub(crate) struct TaskContext<'a> {
    pub folder: &'a Path,
    /// Is told the fraction that is done, and fails if the run is to stop.
    pub progress: &'a (dyn Fn(f64) -> Result<()> + Sync),
    /// Tells the user something.
    pub note: &'a (dyn Fn(&str) + Sync),
}

impl TaskContext<'_> {
    /// Writes a file for [`TaskResult::floats`] to open.
    pub fn write_floats<'a>(
        &self,
        name: &str,
        parts: impl IntoIterator<Item = &'a [f32]>,
    ) -> Result<()> {
        self.write(name, parts.into_iter().map(bytemuck::cast_slice))
    }

    /// Reads a file that it wrote, and removes it.
    pub fn take_floats(&self, name: &str) -> Result<Vec<f32>> {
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
pub(crate) struct TaskResult<T> {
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

impl<T> TaskResult<T> {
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

struct CachedTask<T, F> {
    spec: TaskSpec,
    work: F,
    result: OnceLock<Arc<TaskResult<T>>>,
}

impl<T, F> Task for CachedTask<T, F>
where
    T: Serialize + DeserializeOwned + Send + Sync,
    F: Fn(&TaskContext<'_>) -> Result<T> + Send + Sync,
{
    fn spec(&self) -> &TaskSpec {
        &self.spec
    }

    fn run(&self, context: &TaskContext<'_>) -> Result<()> {
        let json = serde_json::to_vec(&(self.work)(context)?).expect("a result is plain data");
        context.write(RESULT, [&json[..]].into_iter())
    }

    fn load(&self, cache: &Path) -> bool {
        let folder = cache.join(&self.spec.name);
        if !self.is_done()
            && let Ok(json) = fs::read(folder.join(RESULT))
            && let Ok(value) = serde_json::from_slice(&json)
        {
            let _ =
                self.result.set(Arc::new(TaskResult { value, folder, mapped: Mutex::default() }));
        }
        self.is_done()
    }

    fn is_done(&self) -> bool {
        self.result.get().is_some()
    }
}

/// The fact that a task leaves.
pub(crate) type Measurement<T> = Fact<Arc<TaskResult<T>>>;

impl TaskSpec {
    pub fn task<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        self,
        work: impl Fn(&TaskContext<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Measurement<T> {
        let task = Arc::new(CachedTask { spec: self, work, result: OnceLock::new() });
        Fact::after(vec![Job::of_task(task.clone())], move || {
            task.result.get().expect("a task runs before what needs it").clone()
        })
    }
}
