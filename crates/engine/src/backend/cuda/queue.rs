//! A device's command queue. Commands are issued in short segments. A segment that recurs with the same arguments is
//! captured as a CUDA graph and replayed, so every part of a step with fixed shapes replays without help from the
//! model.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::{result as driver, sys};

use super::ffi::{ErrorContext, Handle};
use crate::Result;

/// Small enough that the GPU starts soon after a synchronization, and that a changing shape invalidates few commands.
const COMMANDS_PER_SEGMENT: usize = 24;
/// A shorter segment is no faster as a graph.
const MIN_GRAPH_COMMANDS: usize = 4;
/// A capture costs about as much as issuing the segment this many times.
const CAPTURE_THRESHOLD: u32 = 3;
/// The graph cache is cleared when it reaches this size.
const MAX_CACHED_SEGMENTS: usize = 4096;

pub type Stream = Handle<sys::CUstream_st>;

/// A kernel launch, a copy or a library call.
pub trait Command: Send + Sync {
    /// Issues the command on `stream`. `words` are its arguments: addresses and numbers.
    ///
    /// # Safety
    /// `words` must be the arguments that this command expects, and each address must point to enough memory.
    unsafe fn issue(&self, words: &[u64], stream: Stream) -> Result<()>;

    /// The size of the scratch memory whose address is the last argument.
    fn workspace_bytes(&self) -> usize {
        0
    }
}

struct Graph {
    handle: Handle<sys::CUgraphExec_st>,
    /// The cache key contains the commands' addresses, so these must not be reused.
    _commands: Vec<Arc<dyn Command>>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this graph owns the handle. The driver lets a running replay complete.
        let _ = unsafe { driver::graph::exec_destroy(self.handle.0) };
    }
}

#[derive(Default)]
struct GraphCacheEntry {
    submit_count: u32,
    graph: Option<Graph>,
}

pub struct Queue {
    pub stream: Stream,
    commands: Vec<Arc<dyn Command>>,
    /// For each command: its address, its argument count, and its arguments. This is the key of `graph_cache`.
    words: Vec<u64>,
    graph_cache: HashMap<Vec<u64>, GraphCacheEntry, xxhash_rust::xxh3::Xxh3DefaultBuilder>,
}

pub fn create_stream() -> Result<Stream> {
    driver::stream::create(driver::stream::StreamKind::NonBlocking).context("creating a stream").map(Handle)
}

pub fn synchronize_stream(stream: Stream) -> Result<()> {
    // SAFETY: streams are never destroyed.
    unsafe { driver::stream::synchronize(stream.0) }.context("synchronizing a stream")
}

impl Queue {
    pub fn new() -> Result<Self> {
        Ok(Self { stream: create_stream()?, commands: Vec::new(), words: Vec::new(), graph_cache: HashMap::default() })
    }

    /// # Safety
    /// As for [`Command::issue`]. Memory that `words` point to may be reused only by later commands.
    pub unsafe fn push(&mut self, command: Arc<dyn Command>, words: &[u64]) -> Result<()> {
        self.words.extend([Arc::as_ptr(&command).addr() as u64, words.len() as u64]);
        self.words.extend(words);
        self.commands.push(command);
        if self.commands.len() < COMMANDS_PER_SEGMENT { Ok(()) } else { self.flush() }
    }

    pub fn clear_graph_cache(&mut self) {
        self.graph_cache.clear();
    }

    pub fn flush(&mut self) -> Result<()> {
        let commands = std::mem::take(&mut self.commands);
        let words = std::mem::take(&mut self.words);
        let stream = self.stream;
        let issue_all = || {
            commands.iter().try_fold(&words[..], |remaining, command| {
                let (arguments, remaining) = remaining[2..].split_at(remaining[1] as usize);
                // SAFETY: the caller of `push` guaranteed these arguments.
                unsafe { command.issue(arguments, stream) }.map(|()| remaining)
            })
        };
        if commands.len() < MIN_GRAPH_COMMANDS {
            return issue_all().map(drop);
        }
        if self.graph_cache.len() >= MAX_CACHED_SEGMENTS {
            self.clear_graph_cache();
        }
        let entry = self.graph_cache.entry(words.clone()).or_default();
        entry.submit_count = entry.submit_count.saturating_add(1);
        if entry.submit_count == CAPTURE_THRESHOLD {
            entry.graph =
                Some(Graph { handle: capture_graph(stream, || issue_all().map(drop))?, _commands: commands.clone() });
        }
        match &entry.graph {
            // SAFETY: the graph was captured from these commands with these arguments.
            Some(graph) => unsafe { driver::graph::launch(graph.handle.0, stream.0) }.context("replaying a graph"),
            None => issue_all().map(drop),
        }
    }
}

fn capture_graph(stream: Stream, issue: impl FnOnce() -> Result<()>) -> Result<Handle<sys::CUgraphExec_st>> {
    let mut handle = std::ptr::null_mut();
    // SAFETY: the capture always ends, and its graph is destroyed once. The relaxed mode lets data loaders keep
    // running.
    unsafe {
        driver::stream::begin_capture(stream.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
            .context("capturing a graph")?;
        let issue_result = issue();
        let graph = driver::stream::end_capture(stream.0).context("capturing a graph");
        let graph = graph
            .map_err(|cause| issue_result.as_ref().err().map_or(cause, |first| crate::Error::Gpu(first.to_string())))?;
        let instantiated = issue_result.and_then(|()| {
            sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0).result().context("instantiating a graph")
        });
        driver::graph::destroy(graph).context("instantiating a graph").and(instantiated).map(|()| Handle(handle))
    }
}
