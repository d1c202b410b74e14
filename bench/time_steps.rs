//! checkrail's side of detector_step.py and voice_step.py: trains through the library, and prints the GEMM microkernel's
//! peak FLOPS and the FLOP count of all steps, as JSON.
//!
//! `time-steps RUN_DIRECTORY [SETTING=VALUE]...`

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use checkrail::{Overrides, Run, Summary};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, run_directory, assignments @ ..] = &arguments[..] else {
        return Err("usage: time-steps RUN_DIRECTORY [SETTING=VALUE]...".into());
    };
    let mut overrides = Overrides::default();
    assignments.iter().try_for_each(|assignment| overrides.parse_assignment(assignment))?;
    let run = Run::prepare(&overrides, Some(Path::new(run_directory)), &mut Summary::default())?;
    let device = run.plan.device().clone();
    // Other load on the machine can only lower a measurement, so the maximum of several counts.
    let measure_flops = || {
        device.run_in_thread_pool(|| {
            Ok(device.open_backend()?.measure_peak_flops(Duration::from_millis(50))?.unwrap_or(0.0))
        })
    };
    let measure_max_flops = || (0..10).try_fold(0.0_f64, |max, _| measure_flops().map(|flops| flops.max(max)));
    let flops_before = measure_max_flops()?;
    let flop_count = run.train(&AtomicBool::new(false))?.flop_count;
    let peak_flops = flops_before.max(measure_max_flops()?);
    println!("{}", serde_json::json!({"peak_flops": peak_flops, "flop_count": flop_count}));
    Ok(())
}
