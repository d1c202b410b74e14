//! Collective operations among ranks that are threads of one process.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use checkrail_engine::{Error, HostCommunicator, Result};

#[derive(Default)]
struct GatherState {
    /// Each rank's values for the gather in progress.
    contributions: Vec<Option<Vec<f64>>>,
    /// The result of the last completed gather.
    gathered: Arc<Vec<f64>>,
    /// The number of completed gathers.
    generation: u64,
    peer_exited: bool,
}

struct Rendezvous {
    state: Mutex<GatherState>,
    state_changed: Condvar,
}

impl Rendezvous {
    fn lock_state(&self) -> MutexGuard<'_, GatherState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Once one rank's communicator is dropped, the other ranks fail with [`Error::PeerExited`] instead of waiting for it.
pub struct ThreadCommunicator {
    rank: usize,
    world_size: usize,
    rendezvous: Arc<Rendezvous>,
}

/// Returns a communicator for each of `world_size` ranks, in rank order.
pub fn create_thread_communicators(world_size: usize) -> Vec<ThreadCommunicator> {
    let state = Mutex::new(GatherState { contributions: vec![None; world_size], ..GatherState::default() });
    let rendezvous = Arc::new(Rendezvous { state, state_changed: Condvar::new() });
    (0..world_size).map(|rank| ThreadCommunicator { rank, world_size, rendezvous: rendezvous.clone() }).collect()
}

impl Drop for ThreadCommunicator {
    fn drop(&mut self) {
        self.rendezvous.lock_state().peer_exited = true;
        self.rendezvous.state_changed.notify_all();
    }
}

impl HostCommunicator for ThreadCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_gather(&self, values: &[f64]) -> Result<Vec<f64>> {
        let state_changed = &self.rendezvous.state_changed;
        let mut state = self.rendezvous.lock_state();
        let generation = state.generation;
        state.contributions[self.rank] = Some(values.into());
        if state.contributions.iter().all(Option::is_some) {
            state.gathered = Arc::new(state.contributions.iter_mut().filter_map(Option::take).flatten().collect());
            state.generation += 1;
            state_changed.notify_all();
        }
        let state = state_changed
            .wait_while(state, |state| state.generation == generation && !state.peer_exited)
            .unwrap_or_else(PoisonError::into_inner);
        if state.generation == generation {
            return Err(Error::PeerExited);
        }
        let gathered = state.gathered.clone();
        drop(state);
        Ok(gathered.to_vec())
    }

    /// A gather is fast enough here, since GPUs reduce their gradients through NCCL.
    fn all_reduce_sum(&self, values: &mut [f32]) -> Result<()> {
        let gathered = self.all_gather(&Vec::from_iter(values.iter().copied().map(f64::from)))?;
        let length = values.len();
        for (index, sum) in values.iter_mut().enumerate() {
            *sum = gathered[index..].iter().step_by(length).sum::<f64>() as f32;
        }
        Ok(())
    }
}
