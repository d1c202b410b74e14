//! Running an operation on its own thread, while Python runs its other threads and handles Ctrl-C.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::convert::to_python_error;

pub const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What a signal does, besides setting the operation's interrupt flag.
#[derive(PartialEq, Eq)]
pub enum OnSignal {
    /// Raise at once, and let the operation finish in the background.
    Detach,
    /// Raise after the operation has saved its state. A second signal detaches it.
    Wait,
}

/// Calls `operation` with its interrupt flag on a new thread, and waits for it without holding the GIL.
pub fn run_interruptible<T: Send + 'static>(
    python: Python<'_>,
    on_signal: OnSignal,
    operation: impl FnOnce(&AtomicBool) -> checkrail::Result<T> + Send + 'static,
) -> PyResult<T> {
    run_polling(python, on_signal, |_| Ok(()), operation)
}

/// Does the same as [`run_interruptible`], and calls `poll` on this thread while it waits and at the end. An exception
/// from `poll` acts as a signal.
pub fn run_polling<T: Send + 'static>(
    python: Python<'_>,
    on_signal: OnSignal,
    mut poll: impl FnMut(Python<'_>) -> PyResult<()> + Send,
    operation: impl FnOnce(&AtomicBool) -> checkrail::Result<T> + Send + 'static,
) -> PyResult<T> {
    let interrupt = Arc::new(AtomicBool::new(false));
    let (sender, receiver) = channel();
    let operation_interrupt = interrupt.clone();
    std::thread::Builder::new().spawn(move || drop(sender.send(operation(&operation_interrupt))))?;
    let mut pending_exception = None;
    let result = python.detach(move || {
        loop {
            match receiver.recv_timeout(SIGNAL_POLL_INTERVAL) {
                Ok(result) => {
                    if let (Err(finding), Some(_)) = (&result, &pending_exception) {
                        // The signal's exception is raised instead of this error, which says how to resume.
                        let _ = writeln!(io::stderr(), "{finding}");
                    }
                    return pending_exception.map_or_else(|| Python::attach(&mut poll).map(|()| result), Err);
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(PyRuntimeError::new_err("checkrail failed; please report it"));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            let is_stopping = pending_exception.is_some();
            let check = |python: Python<'_>| {
                python.check_signals().and_then(|()| if is_stopping { Ok(()) } else { poll(python) })
            };
            if let Err(exception) = Python::attach(check) {
                if interrupt.swap(true, Ordering::Relaxed) || on_signal == OnSignal::Detach {
                    return Err(exception);
                }
                pending_exception = Some(exception);
            }
        }
    })?;
    result.map_err(|finding| to_python_error(python, &finding))
}
