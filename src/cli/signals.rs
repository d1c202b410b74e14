//! The signals that make a command save its work and stop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use checkrail_findings::write_stderr;

use super::output::EXIT_INTERRUPTED;

/// Set once such a signal has arrived.
pub static INTERRUPT: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Returns whether SIGHUP is ignored, as under `nohup`. A child process inherits that, and survives its own SIGHUP.
#[cfg(unix)]
fn is_hangup_ignored() -> bool {
    std::process::Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).status().is_ok_and(|status| status.success())
}

/// Makes SIGTERM and SIGHUP set [`INTERRUPT`]. An MPI launcher or a closing terminal may send them twice, so a repeated
/// signal does not end the process.
fn register_termination_handlers() {
    #[cfg(unix)]
    for signal in
        [signal_hook::consts::SIGTERM].into_iter().chain((!is_hangup_ignored()).then_some(signal_hook::consts::SIGHUP))
    {
        let _ = signal_hook::flag::register(signal, INTERRUPT.clone());
    }
}

/// Makes a signal set [`INTERRUPT`], and say that the command is busy with `activity`. If registration fails, a signal
/// loses only the work that is not saved yet, so that is not an error.
pub fn register_interrupt_handlers(activity: &'static str) {
    register_termination_handlers();
    let _ = ctrlc::set_handler(move || match INTERRUPT.swap(true, Ordering::Relaxed) {
        false => write_stderr(format_args!("\n{activity}; Ctrl-C again stops at once")),
        true => std::process::exit(EXIT_INTERRUPTED.into()),
    });
}

/// Keeps a worker rank alive. An MPI launcher signals every rank, and rank 0 needs the workers to complete its step.
pub fn register_worker_handlers() {
    register_termination_handlers();
    let _ = ctrlc::set_handler(|| {});
}
