//! The run directory: its lock, its file names, and its files other than checkpoints.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use checkrail_config::Overrides;
use checkrail_findings::{Code, Finding, Result, Summary, sync_file, write_atomically};
use checkrail_weights::{WeightFile, find_tensorflow_index};
use serde_json::{Map, Value, json};

use crate::finding_log::{FINDINGS_FILE, FindingLog};
use crate::tensorboard::EventWriter;

const BEST_CHECKPOINT_FILE: &str = "best.safetensors";
const LAST_CHECKPOINT_FILE: &str = "last.safetensors";
const METRICS_FILE: &str = "metrics.jsonl";
const REPORT_FILE: &str = "report.html";
const SPLITS_FILE: &str = "splits.json";
const CONFIG_FILE: &str = "config.toml";
/// An empty file. Locks are mandatory on Windows, so a locked file cannot be read.
const LOCK_FILE: &str = ".lock";

/// Returns the weight file that `path` refers to. For a directory, that is a run's best checkpoint, else its last, else
/// the latest TensorFlow checkpoint.
pub fn resolve_model_path(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    [BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE]
        .into_iter()
        .map(|name| path.join(name))
        .find(|checkpoint_path| checkpoint_path.exists())
        .or_else(|| find_tensorflow_index(path))
        .ok_or_else(|| {
            Finding::error(Code::BadWeights, format!("this directory has no {BEST_CHECKPOINT_FILE}"))
                .file(path)
                .hint("give a directory that `checkrail train` wrote, or a weight file")
        })
}

/// Returns whether `path` is a run's `config.toml`. That lists every setting, which a hand-written file does not.
fn is_run_config(path: &Path) -> bool {
    let keys = ["data", "seed", "checkpoint_every", "warmup_start", "norm_momentum"];
    Overrides::from_file(path).is_ok_and(|settings| keys.iter().all(|key| settings.contains_key(key)))
}

/// Returns whether the file at `path` is empty or starts like a metrics record.
fn is_metrics_log(path: &Path) -> bool {
    const PREFIX: &str = r#"{"step":"#;
    let mut head = String::new();
    let result = File::open(path).and_then(|file| BufReader::new(file.take(PREFIX.len() as u64)).read_line(&mut head));
    result.is_ok() && PREFIX.starts_with(&head)
}

/// A run directory, locked against other processes until this value is dropped.
pub struct RunDirectory {
    pub path: PathBuf,
    _lock: File,
    metrics: File,
    /// Created on first use.
    events: Option<EventWriter>,
    pub findings: FindingLog,
}

impl RunDirectory {
    /// Fails unless `path` is absent or empty, so that a new run can use it.
    pub fn check_available(path: &Path) -> Result<()> {
        // A run that was killed while it created its directory leaves only these files, which hold no results.
        let is_stale = |entry: fs::DirEntry| {
            entry.file_name() == "config.toml.partial"
                || (matches!(entry.file_name().to_str(), Some(METRICS_FILE | LOCK_FILE))
                    && entry.metadata().is_ok_and(|metadata| metadata.len() == 0))
        };
        if !path.exists() || path.read_dir().is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_stale))) {
            return Ok(());
        }
        let hint = format!("give another --out, or continue with `checkrail train --resume {}`", path.display());
        Err(Finding::error(Code::RunExists, "this already exists, and a run never overwrites").file(path).hint(hint))
    }

    /// Returns whether `path` has the settings and the log that `checkrail train` writes.
    pub fn is_run(path: &Path) -> bool {
        is_run_config(&path.join(CONFIG_FILE)) && is_metrics_log(&path.join(METRICS_FILE))
    }

    /// Fails if resuming in `path` would replace a file that checkrail may not have written.
    pub fn check_resumable(path: &Path) -> Result<()> {
        if Self::is_run(path) {
            return Ok(());
        }
        let has_run_config = is_run_config(&path.join(CONFIG_FILE));
        let get_fingerprint = |name: &str| Some(WeightFile::open(&path.join(name)).ok()?.metadata?.fingerprint);
        let has_matching_best = get_fingerprint(BEST_CHECKPOINT_FILE)
            .is_some_and(|best| Some(best) == get_fingerprint(LAST_CHECKPOINT_FILE));
        let is_foreign = |name: &&str| {
            path.join(name).exists()
                && !match *name {
                    CONFIG_FILE => has_run_config,
                    METRICS_FILE => is_metrics_log(&path.join(METRICS_FILE)),
                    BEST_CHECKPOINT_FILE => has_matching_best,
                    _ => has_run_config && has_matching_best,
                }
        };
        let Some(name) = [CONFIG_FILE, METRICS_FILE, BEST_CHECKPOINT_FILE, REPORT_FILE, FINDINGS_FILE, SPLITS_FILE]
            .into_iter()
            .find(is_foreign)
        else {
            return Ok(());
        };
        let message = format!("this is not a complete run directory, and resuming here would replace its {name}");
        let hint = format!("--resume {} continues in a new run directory", path.join(LAST_CHECKPOINT_FILE).display());
        Err(Finding::error(Code::CannotResume, message).file(path).hint(hint))
    }

    /// Creates the directory `requested_path`, or else the first unused one of `runs/STEM`, `runs/STEM2`, ...
    pub fn create_unique(requested_path: Option<&Path>, stem: &str) -> Result<PathBuf> {
        if let Some(path) = requested_path {
            Self::check_available(path)?;
            return fs::create_dir_all(path).map(|()| path.into()).map_err(|cause| Finding::cannot_write(path, cause));
        }
        let parent = Path::new("runs");
        fs::create_dir_all(parent).map_err(|cause| Finding::cannot_write(parent, cause))?;
        let mut suffix = 1;
        loop {
            let path = parent.join(if suffix == 1 { stem.into() } else { format!("{stem}{suffix}") });
            match fs::create_dir(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => suffix += 1,
                result => return result.map_err(|cause| Finding::cannot_write(&path, cause)).map(|()| path),
            }
        }
    }

    /// Opens and locks a directory from [`Self::create_unique`], of this command or an earlier one.
    pub fn open(path: &Path) -> Result<Self> {
        let open_file = |name: &str| {
            let file = File::options().create(true).write(true).truncate(false).open(path.join(name));
            file.map_err(|cause| Finding::cannot_write(&path.join(name), cause))
        };
        let lock = open_file(LOCK_FILE)?;
        // Some network file systems cannot lock, and that should not stop a run.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            let finding = Finding::error(Code::RunExists, "another checkrail is training in this directory");
            return Err(finding.file(path).hint("wait for it, or stop it first"));
        }
        let metrics = open_file(METRICS_FILE)?;
        Ok(Self { path: path.into(), _lock: lock, metrics, events: None, findings: FindingLog::new(path) })
    }

    pub fn best_checkpoint_path(run_path: &Path) -> PathBuf {
        run_path.join(BEST_CHECKPOINT_FILE)
    }

    pub fn last_checkpoint_path(run_path: &Path) -> PathBuf {
        run_path.join(LAST_CHECKPOINT_FILE)
    }

    pub fn config_path(run_path: &Path) -> PathBuf {
        run_path.join(CONFIG_FILE)
    }

    pub fn report_path(run_path: &Path) -> PathBuf {
        run_path.join(REPORT_FILE)
    }

    /// Writes `settings` as `config.toml`. TOML has no null, so a null value is omitted, or written as `none` if its key
    /// is among `nullable_keys`.
    pub fn write_config(&self, settings: &Map<String, Value>, nullable_keys: &[&str]) -> Result<()> {
        let entries = settings.iter().filter_map(|(key, value)| match value {
            Value::Null => nullable_keys.contains(&key.as_str()).then(|| (key.clone(), "none".into())),
            value => Some((key.clone(), value.clone())),
        });
        let text = toml::to_string(&entries.collect::<Map<_, _>>());
        write_atomically(&Self::config_path(&self.path), |file| {
            file.write_all(text.map_err(io::Error::other)?.as_bytes())
        })
    }

    /// Writes `content` as `samples/STEP-NAME`.
    pub(crate) fn save_artifact(&self, step: u64, name: &str, content: &[u8]) -> Result<()> {
        let directory = self.path.join("samples");
        fs::create_dir_all(&directory).map_err(|cause| Finding::cannot_write(&directory, cause))?;
        write_atomically(&directory.join(format!("{step:07}-{name}")), |file| file.write_all(content))
    }

    pub(crate) fn write_report(&self, html: &str) -> Result<()> {
        write_atomically(&Self::report_path(&self.path), |file| file.write_all(html.as_bytes()))
    }

    /// Writes `splits.json`, with the samples of each split and the files that are in no split.
    pub fn write_splits(&self, summary: &Summary) -> Result<()> {
        let Summary { splits, files, .. } = summary;
        let mut content = json!(splits);
        content["skipped"] = json!(files.skipped);
        content["excluded"] = json!(files.excluded);
        write_atomically(&self.path.join(SPLITS_FILE), |file| file.write_all(&serde_json::to_vec_pretty(&content)?))
    }

    fn with_metrics<T>(&mut self, operation: impl FnOnce(&mut File) -> io::Result<T>) -> Result<T> {
        operation(&mut self.metrics).map_err(|cause| Finding::cannot_write(&self.path.join(METRICS_FILE), cause))
    }

    fn with_events(&mut self, operation: impl FnOnce(&mut EventWriter) -> io::Result<()>) -> Result<()> {
        let events = self.events.take().map_or_else(|| EventWriter::create(&self.path), Ok);
        events
            .and_then(|events| operation(self.events.insert(events)))
            .map_err(|cause| Finding::cannot_write(&self.path, cause))
    }

    /// Appends `record` to the metrics log and to the TensorBoard events.
    pub(crate) fn log_metrics(&mut self, record: &Value) -> Result<()> {
        self.with_metrics(|file| file.write_all(format!("{record}\n").as_bytes()))?;
        self.with_events(|events| events.write_metrics(record))
    }

    pub(crate) fn open_metrics(&self) -> Result<BufReader<File>> {
        let path = self.path.join(METRICS_FILE);
        File::open(&path).map(BufReader::new).map_err(|cause| Finding::cannot_read(&path, cause))
    }

    /// Flushes the metrics log to disk, and returns its length in bytes.
    pub(crate) fn sync_metrics(&mut self) -> Result<u64> {
        self.with_metrics(|file| sync_file(file).and_then(|()| file.stream_position()))
    }

    /// Discards the records after `step`, at which the metrics log had `byte_count` bytes.
    pub(crate) fn truncate_metrics(&mut self, step: u64, byte_count: u64) -> Result<()> {
        self.with_metrics(|file| {
            file.set_len(byte_count.min(file.metadata()?.len()))?;
            file.seek(SeekFrom::End(0)).map(drop)
        })?;
        self.with_events(|events| events.purge_after_step(step))
    }
}
