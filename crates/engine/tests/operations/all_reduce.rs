//! All-reduce between devices.

use checkrail_engine::*;

use crate::backends::BACKENDS;

struct SingleRankCommunicator;

impl HostCommunicator for SingleRankCommunicator {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn all_gather(&self, values: &[f64]) -> Result<Vec<f64>> {
        Ok(values.into())
    }

    fn all_reduce_sum(&self, _: &mut [f32]) -> Result<()> {
        Ok(())
    }
}

/// This is all of NCCL that one GPU can test.
#[test]
fn only_a_gpu_has_a_communicator_and_all_reduce_over_one_rank_is_the_identity() -> Result<()> {
    for backend in BACKENDS.iter() {
        let communicator = backend.create_communicator(&SingleRankCommunicator)?;
        assert_eq!(communicator.is_some(), backend.get_memory_info()?.is_some());
        let mut tensor = Tensor::from_slice(&[1.0, -2.5, 3.0])?;
        if let Some(communicator) = communicator {
            communicator.start_all_reduce(&mut [&mut tensor])?;
            communicator.wait()?;
        }
        assert_eq!(tensor.to_vec()?, [1.0, -2.5, 3.0]);
    }
    Ok(())
}
