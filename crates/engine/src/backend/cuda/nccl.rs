//! All-reduce across GPUs through NCCL, on a separate stream, so that it overlaps the backward pass.

use std::ffi::{c_int, c_void};

use cudarc::driver::{result as driver, sys};

use super::compatibility::Library;
use super::ffi::{ErrorContext, Handle, to_pointer};
use super::launch::Cuda;
use super::libraries::load_all;
use super::ops::axpby::f32_ptr_mut;
use super::queue::{Stream, create_stream};
use crate::{DeviceCommunicator, Error, HostCommunicator, Result, Tensor};

/// `ncclFloat32` and `ncclSum` of nccl.h.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
struct UniqueId([u8; 128]);

type AllReduce =
    unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, *mut c_void, sys::CUstream) -> c_int;
type GroupCall = unsafe extern "C" fn() -> c_int;

/// The communicator is never destroyed, because that would wait for ranks that may have exited.
pub struct Nccl<'a> {
    cuda: &'a Cuda,
    communicator: Handle<c_void>,
    stream: Stream,
    event: Handle<sys::CUevent_st>,
    all_reduce: AllReduce,
    group_start: GroupCall,
    group_end: GroupCall,
}

fn check_status(status: c_int, action: &str) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    Err(Error::Distributed(format!("NCCL failed with status {status} while {action}; set NCCL_DEBUG=WARN for details")))
}

impl<'a> Nccl<'a> {
    /// Every rank of `host` must call this together.
    pub fn new(cuda: &'a Cuda, host: &dyn HostCommunicator) -> Result<Self> {
        type GetUniqueId = unsafe extern "C" fn(*mut UniqueId) -> c_int;
        type InitRank = unsafe extern "C" fn(*mut *mut c_void, c_int, UniqueId, c_int) -> c_int;

        let [library] = load_all([Library::Nccl], cuda.system)
            .map_err(|finding| Error::Distributed(format!("{}; {}", finding.message, finding.hint)))?;
        cuda.device.bind_context()?;
        let mut id = UniqueId([0; 128]);
        let mut communicator = std::ptr::null_mut();
        // SAFETY: the library stays loaded, each function has the type that nccl.h declares, and
        // the two that are called write only their first argument.
        unsafe {
            let get_unique_id = library.get::<GetUniqueId>("ncclGetUniqueId").context("loading NCCL")?;
            let init_rank = library.get::<InitRank>("ncclCommInitRank").context("loading NCCL")?;
            if host.rank() == 0 {
                check_status(get_unique_id(&mut id), "creating its unique id")?;
            }
            let id = UniqueId(host.broadcast(&id.0)?.try_into().context("broadcasting NCCL's unique id")?);
            let status = init_rank(&mut communicator, host.world_size() as c_int, id, host.rank() as c_int);
            check_status(status, "initializing the communicator")?;
            let event = driver::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
            Ok(Self {
                cuda,
                communicator: Handle(communicator),
                event: Handle(event.context("creating an event")?),
                stream: create_stream()?,
                all_reduce: *library.get::<AllReduce>("ncclAllReduce").context("loading NCCL")?,
                group_start: *library.get::<GroupCall>("ncclGroupStart").context("loading NCCL")?,
                group_end: *library.get::<GroupCall>("ncclGroupEnd").context("loading NCCL")?,
            })
        }
    }

    /// Makes `later` wait for every command that has been issued on `earlier`.
    fn order_streams(&self, earlier: Stream, later: Stream) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: neither the event nor the streams are ever destroyed. A wait refers to the most recent record.
        unsafe {
            driver::event::record(self.event.0, earlier.0)
                .and_then(|()| driver::stream::wait_event(later.0, self.event.0, flags))
        }
        .context("ordering two streams")
    }
}

impl DeviceCommunicator for Nccl<'_> {
    fn start_all_reduce(&self, tensors: &mut [&mut Tensor]) -> Result<()> {
        const ACTION: &str = "all-reducing gradients";
        let buffers = (tensors.iter_mut())
            .map(|tensor| Ok((f32_ptr_mut(self.cuda, tensor)?, tensor.size_in_bytes() / size_of::<f32>())))
            .collect::<Result<Vec<_>>>()?;
        let mut state = self.cuda.device.stream_state()?;
        state.queue.flush()?;
        self.order_streams(state.queue.stream, self.stream)?;
        // SAFETY: each buffer belongs to one tensor on this device, which the caller keeps until `wait`.
        unsafe {
            check_status((self.group_start)(), ACTION)?;
            let result = buffers.into_iter().try_for_each(|(address, count)| {
                let values = to_pointer(address);
                let status = (self.all_reduce)(values, values, count, FLOAT32, SUM, self.communicator.0, self.stream.0);
                check_status(status, ACTION)
            });
            result.and(check_status((self.group_end)(), ACTION))
        }
    }

    fn wait(&self) -> Result<()> {
        let mut state = self.cuda.device.stream_state()?;
        state.queue.flush().and_then(|()| self.order_streams(self.stream, state.queue.stream))
    }
}
