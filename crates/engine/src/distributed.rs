//! Data-parallel training: each rank takes a shard of the batch, and all make the same collective calls in the same order.

use std::ops::Add;

use crate::{Backend, Error, Result, Tensor};

/// An all-reduce starts once this many bytes of gradients are ready, concurrently with the rest of the backward pass.
pub(crate) const BUCKET_BYTES: usize = 25 << 20;
/// On the host, tensors with fewer elements than this are coalesced into one all-reduce.
const COALESCE_THRESHOLD: usize = 1 << 16;

/// Collectives over host memory.
pub trait HostCommunicator: Send + Sync {
    fn rank(&self) -> usize;

    fn world_size(&self) -> usize;

    /// Every rank's `values`, concatenated in rank order. All ranks must pass the same length.
    fn all_gather(&self, values: &[f64]) -> Result<Vec<f64>>;

    /// Replaces each of `values` by its sum over the ranks, bit-identical on all.
    fn all_reduce_sum(&self, values: &mut [f32]) -> Result<()>;

    /// Returns rank 0's `bytes`.
    fn broadcast(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let length = self.all_gather(&[bytes.len() as f64])?[0] as usize;
        let padded = (0..length).map(|index| bytes.get(index).copied().map_or(0.0, f64::from));
        Ok(self.all_gather(&padded.collect::<Vec<_>>())?[..length].iter().map(|&byte| byte as u8).collect())
    }
}

/// Collectives over device memory.
pub trait DeviceCommunicator: Send + Sync {
    /// Starts replacing the f32 `tensors` by their sums over the ranks. They must not be used before [`wait`](Self::wait).
    fn start_all_reduce(&self, tensors: &mut [&mut Tensor]) -> Result<()>;

    /// Makes later kernels wait for all started all-reduces.
    fn wait(&self) -> Result<()>;
}

pub struct ProcessGroup<'a> {
    pub host: &'a dyn HostCommunicator,
    device: Option<Box<dyn DeviceCommunicator + 'a>>,
}

impl<'a> ProcessGroup<'a> {
    pub fn new(host: &'a dyn HostCommunicator, backend: &'a dyn Backend) -> Result<Self> {
        let has_gpu = host.all_gather(&[backend.get_memory_info()?.is_some().into()])?;
        if has_gpu.iter().any(|&flag| flag != has_gpu[0]) {
            return Err(Error::Distributed("some ranks have a GPU and others have none".into()));
        }
        Ok(Self { host, device: backend.create_communicator(host)? })
    }

    /// Folds each of `values` over the ranks with `combine`, in rank order and from zero.
    pub(crate) fn all_reduce_with(&self, values: &[f64], combine: fn(f64, f64) -> f64) -> Result<Vec<f64>> {
        let gathered = self.host.all_gather(values)?;
        let reduce = |index: usize| gathered[index..].iter().copied().step_by(values.len()).fold(0.0, combine);
        Ok((0..values.len()).map(reduce).collect())
    }

    /// Returns [`Backend::channel_sums`] and the row count, both over all ranks.
    pub(crate) fn channel_sums(
        &self,
        backend: &dyn Backend,
        lhs: &Tensor,
        rhs: &Tensor,
    ) -> Result<([Vec<f64>; 2], usize)> {
        let [sums, product_sums] = backend.channel_sums(lhs, rhs)?;
        let channels = lhs.channels();
        let totals = self.all_reduce_with(&[sums, product_sums, vec![lhs.row_count() as f64]].concat(), f64::add)?;
        Ok(([totals[..channels].into(), totals[channels..2 * channels].into()], totals[2 * channels] as usize))
    }

    /// See [`DeviceCommunicator::start_all_reduce`]. Without a device communicator, it completes before it returns.
    pub(crate) fn start_all_reduce(&self, tensors: &mut [&mut Tensor]) -> Result<()> {
        if let Some(device) = &self.device {
            return device.start_all_reduce(tensors);
        }
        let slices = tensors.iter_mut().map(|tensor| tensor.as_f32_slice_mut()).collect::<Result<Vec<_>>>()?;
        let (small, large): (Vec<_>, Vec<_>) = slices.into_iter().partition(|slice| slice.len() < COALESCE_THRESHOLD);
        large.into_iter().try_for_each(|slice| self.host.all_reduce_sum(slice))?;
        let mut coalesced: Vec<f32> = small.iter().flat_map(|slice| slice.iter().copied()).collect();
        self.host.all_reduce_sum(&mut coalesced)?;
        small.into_iter().flatten().zip(coalesced).for_each(|(value, sum)| *value = sum);
        Ok(())
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.device.as_ref().map_or(Ok(()), |device| device.wait())
    }
}
