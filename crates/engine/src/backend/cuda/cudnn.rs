//! Convolutions through cuDNN's graph API, in which every object is a descriptor with attributes.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use cudarc::cudnn::sys::cudnnDataType_t::*;
use cudarc::cudnn::sys::cudnnPointwiseMode_t::*;
use cudarc::cudnn::{result as library, sys};

use super::ffi::{ErrorContext, Handle};
use super::library_op::{ConvPass, ConvProblem, LibraryEpilogue, LibraryOpKey};
use super::queue::{Command, Stream};
use crate::{DType, Result, Shape};

const MAX_WORKSPACE_BYTES: i64 = 256 << 20;
/// How many of the engine configurations that cuDNN's heuristics rank are considered.
const MAX_ENGINE_CONFIGS: usize = 24;

// A tensor's id is its index among a command's arguments. Ids above `OUTPUT_ID` are virtual tensors, never stored.
const LHS_ID: usize = 0;
const RHS_ID: usize = 1;
const RESIDUAL_ID: usize = 2;
const BIAS_ID: usize = 3;
const OUTPUT_ID: usize = 4;

struct Attribute {
    name: Name,
    kind: Type,
    count: usize,
    /// `count` packed values of type `kind`.
    storage: Vec<u64>,
}

/// `values` are numbers, pointers or C enums of the attribute type `kind`.
fn attribute<T: Copy>(name: Name, kind: Type, values: &[T]) -> Attribute {
    let mut storage = vec![0_u64; size_of_val(values).div_ceil(8)];
    // SAFETY: `storage` is large enough and aligned for any such value, and none has padding.
    unsafe { values.as_ptr().copy_to_nonoverlapping(storage.as_mut_ptr().cast(), values.len()) };
    Attribute { name, kind, count: values.len(), storage }
}

fn int64_attribute(name: Name, values: &[usize]) -> Attribute {
    attribute(name, CUDNN_TYPE_INT64, &values.iter().map(|&value| value as i64).collect::<Vec<_>>())
}

fn descriptor_attribute(name: Name, descriptors: &[&Descriptor]) -> Attribute {
    attribute(
        name,
        CUDNN_TYPE_BACKEND_DESCRIPTOR,
        &descriptors.iter().map(|descriptor| descriptor.0.0).collect::<Vec<_>>(),
    )
}

struct Descriptor(Handle<c_void>);

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this value owns the descriptor.
        unsafe { sys::cudnnBackendDestroyDescriptor(self.0.0) };
    }
}

impl Descriptor {
    fn empty(kind: Kind) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the call only writes `raw`.
        unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut raw) }.result().context("creating a cuDNN descriptor")?;
        Ok(Self(Handle(raw)))
    }

    fn new(kind: Kind, attributes: &[Attribute]) -> Result<Self> {
        let descriptor = Self::empty(kind)?;
        // SAFETY: each attribute holds `count` values of its type, which cuDNN checks against its name.
        let status = unsafe {
            let mut statuses = attributes.iter().map(|Attribute { name, kind, count, storage }| {
                sys::cudnnBackendSetAttribute(descriptor.0.0, *name, *kind, *count as i64, storage.as_ptr().cast())
            });
            statuses
                .try_for_each(|status| status.result())
                .and_then(|()| sys::cudnnBackendFinalize(descriptor.0.0).result())
        };
        status.map_err(|cause| (kind, cause)).context("finalizing a cuDNN descriptor").map(|()| descriptor)
    }

    /// Reads an attribute into `values`, whose elements must have the size of `kind`, and returns the filled part.
    fn get_attribute<'a, T>(&self, name: Name, kind: Type, values: &'a mut [T]) -> Result<&'a [T]> {
        let mut count = 0;
        let capacity = values.len() as i64;
        // SAFETY: cuDNN writes at most `capacity` values, and every caller passes elements of the right size.
        unsafe {
            sys::cudnnBackendGetAttribute(self.0.0, name, kind, capacity, &mut count, values.as_mut_ptr().cast())
        }
        .result()
        .context("reading a cuDNN attribute")?;
        Ok(&values[..count.min(capacity) as usize])
    }

    /// Reads an attribute that holds up to `max_count` descriptors of `kind`.
    fn get_descriptors(&self, name: Name, kind: Kind, max_count: usize) -> Result<Vec<Self>> {
        let mut children = (0..max_count).map(|_| Self::empty(kind)).collect::<Result<Vec<_>>>()?;
        let mut raw: Vec<_> = children.iter().map(|child| child.0.0).collect();
        children.truncate(self.get_attribute(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut raw)?.len());
        Ok(children)
    }
}

fn create_tensor_descriptor(
    id: usize,
    [batch_size, height, width, channels]: Shape,
    dtype: DType,
) -> Result<Descriptor> {
    let is_virtual = id > OUTPUT_ID;
    let kind = if dtype == DType::F32 || is_virtual { CUDNN_DATA_FLOAT } else { CUDNN_DATA_BFLOAT16 };
    Descriptor::new(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        &[
            attribute(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[kind]),
            int64_attribute(CUDNN_ATTR_TENSOR_DIMENSIONS, &[batch_size, channels, height, width]),
            int64_attribute(CUDNN_ATTR_TENSOR_STRIDES, &[height * width * channels, 1, width * channels, channels]),
            int64_attribute(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id]),
            int64_attribute(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[32]),
            attribute(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, &[is_virtual]),
        ],
    )
}

/// The nodes of a cuDNN operation graph.
struct Operations {
    /// In execution order.
    operations: Vec<Descriptor>,
    /// The descriptors that `operations` refer to.
    dependencies: Vec<Descriptor>,
}

fn create_operations(problem: ConvProblem, dtype: DType, epilogue: LibraryEpilogue) -> Result<Operations> {
    let ConvProblem { pass, input, output_channels, geometry: conv_geometry } = problem;
    let output = conv_geometry.output_shape(input, output_channels);
    let filter = [output_channels, conv_geometry.kernel[0], conv_geometry.kernel[1], input[3]];
    // `shapes` are those of lhs, rhs and the output. `names` are the attributes for those three tensors, the geometry,
    // alpha and beta.
    #[rustfmt::skip]
    let (kind, shapes, names) = match pass {
        ConvPass::Forward => (CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, [input, filter, output], [
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
        ]),
        ConvPass::BackwardData => (CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, [output, filter, input], [
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
        ]),
        ConvPass::BackwardWeight => (CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, [output, input, filter], [
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
        ]),
    };
    let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
    let geometry = Descriptor::new(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            attribute(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[CUDNN_DATA_FLOAT]),
            attribute(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &[mode]),
            int64_attribute(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[2]),
            int64_attribute(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &conv_geometry.pad_before),
            int64_attribute(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &conv_geometry.pad_after),
            int64_attribute(CUDNN_ATTR_CONVOLUTION_DILATIONS, &conv_geometry.dilation),
            int64_attribute(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &conv_geometry.stride),
        ],
    )?;
    let pointwise_steps = [
        epilogue.residual.then_some((CUDNN_POINTWISE_ADD, Some((RESIDUAL_ID, shapes[2])))),
        epilogue.bias.then_some((CUDNN_POINTWISE_ADD, Some((BIAS_ID, [1, 1, 1, shapes[2][3]])))),
        epilogue.relu.then_some((CUDNN_POINTWISE_RELU_FWD, None)),
    ];
    let pointwise_count = pointwise_steps.iter().flatten().count();
    let create_stage_output =
        |stage: usize| create_tensor_descriptor(OUTPUT_ID + pointwise_count - stage, shapes[2], dtype);
    let lhs = create_tensor_descriptor(LHS_ID, shapes[0], dtype)?;
    let rhs = create_tensor_descriptor(RHS_ID, shapes[1], dtype)?;
    let mut accumulator = create_stage_output(0)?;
    let mut operations = vec![Descriptor::new(
        kind,
        &[
            descriptor_attribute(names[0], &[&lhs]),
            descriptor_attribute(names[1], &[&rhs]),
            descriptor_attribute(names[2], &[&accumulator]),
            descriptor_attribute(names[3], &[&geometry]),
            attribute(names[4], CUDNN_TYPE_FLOAT, &[1.0_f32]),
            attribute(names[5], CUDNN_TYPE_FLOAT, &[0.0_f32]),
        ],
    )?];
    let mut dependencies = vec![lhs, rhs, geometry];
    for (stage, (mode, operand)) in (1..).zip(pointwise_steps.into_iter().flatten()) {
        let pointwise = Descriptor::new(
            CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
            &[
                attribute(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, &[mode]),
                attribute(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, &[CUDNN_DATA_FLOAT]),
            ],
        )?;
        let stage_output = create_stage_output(stage)?;
        let operand = operand.map(|(id, shape)| create_tensor_descriptor(id, shape, dtype)).transpose()?;
        let mut attributes = vec![
            descriptor_attribute(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &[&pointwise]),
            descriptor_attribute(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, &[&accumulator]),
            descriptor_attribute(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &[&stage_output]),
        ];
        attributes.extend(
            operand.as_ref().map(|operand| descriptor_attribute(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, &[operand])),
        );
        operations.push(Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, &attributes)?);
        dependencies.extend([pointwise, std::mem::replace(&mut accumulator, stage_output)].into_iter().chain(operand));
    }
    dependencies.push(accumulator);
    Ok(Operations { operations, dependencies })
}

/// Whether the engine of `config` is precompiled, is deterministic, and keeps the precision of `dtype`.
fn is_suitable(config: &Descriptor, dtype: DType) -> Result<bool> {
    let engines = config.get_descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let Some(engine) = engines.first() else { return Ok(false) };
    let mut rejected_notes = vec![
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
        CUDNN_NUMERICAL_NOTE_FFT,
        CUDNN_NUMERICAL_NOTE_WINOGRAD,
    ];
    // With f32 inputs, tensor cores use TF32, which has a 10-bit mantissa.
    rejected_notes.extend((dtype == DType::F32).then_some(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
    let mut numerical_notes = [0_u32; 32];
    let mut behavior_notes = [0_u32; 32];
    let numerical_notes =
        engine.get_attribute(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, &mut numerical_notes)?;
    let behavior_notes =
        engine.get_attribute(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, &mut behavior_notes)?;
    let needs_compilation =
        behavior_notes.contains(&(sys::cudnnBackendBehaviorNote_t::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32));
    Ok(!needs_compilation && rejected_notes.iter().all(|&note| !numerical_notes.contains(&(note as u32))))
}

struct Plan {
    handle: Handle<sys::cudnnContext>,
    execution_plan: Descriptor,
    workspace_bytes: usize,
    /// The ids of the tensors that it reads or writes.
    tensor_ids: Vec<usize>,
    /// `execution_plan` refers to these descriptors.
    _config: Descriptor,
    _dependencies: Vec<Descriptor>,
}

impl Command for Plan {
    /// The stream is the one that [`Planner::new`] set on the handle.
    unsafe fn issue(&self, words: &[u64], _: Stream) -> Result<()> {
        let addresses: Vec<u64> = self.tensor_ids.iter().map(|&id| words[id]).collect();
        let variant_pack = Descriptor::new(
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                attribute(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, &addresses),
                int64_attribute(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &self.tensor_ids),
                attribute(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &[words[OUTPUT_ID + 1]]),
            ],
        )?;
        // SAFETY: the caller guarantees the addresses.
        let status = unsafe { sys::cudnnBackendExecute(self.handle.0, self.execution_plan.0.0, variant_pack.0.0) };
        status.result().context("running a cuDNN convolution")
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }
}

pub struct Planner(Handle<sys::cudnnContext>);

impl Planner {
    pub fn new(stream: Stream) -> Result<Self> {
        let handle = library::create_handle().context("initializing cuDNN")?;
        // SAFETY: neither the handle nor the stream is ever destroyed.
        unsafe { library::set_stream(handle, stream.0.cast()) }
            .context("initializing cuDNN")
            .map(|()| Self(Handle(handle)))
    }

    /// Returns the highest-ranked suitable plan for `problem`, or `None` if cuDNN has none.
    pub fn create_plan(&self, problem: ConvProblem, key: LibraryOpKey) -> Result<Option<Arc<dyn Command>>> {
        let LibraryOpKey { input_dtype: dtype, epilogue, .. } = key;
        let Operations { operations, mut dependencies } = create_operations(problem, dtype, epilogue)?;
        // cuDNN reports an unsupported problem as a failure, at any of the following steps.
        let configs = self.rank_engine_configs(&operations, &mut dependencies).unwrap_or_default();
        dependencies.extend(operations);
        let selected = configs.into_iter().find_map(|config| {
            is_suitable(&config, dtype).ok().filter(|&suitable| suitable)?;
            let attributes = [
                self.handle_attribute(CUDNN_ATTR_EXECUTION_PLAN_HANDLE),
                descriptor_attribute(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &[&config]),
            ];
            let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes).ok()?;
            let workspace_bytes = *plan
                .get_attribute(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &mut [0_i64])
                .ok()?
                .first()?;
            (workspace_bytes <= MAX_WORKSPACE_BYTES).then_some((plan, config, workspace_bytes as usize))
        });
        let Some((execution_plan, config, workspace_bytes)) = selected else { return Ok(None) };
        let is_used = |&id: &usize| (id != RESIDUAL_ID || epilogue.residual) && (id != BIAS_ID || epilogue.bias);
        Ok(Some(Arc::new(Plan {
            handle: self.0,
            execution_plan,
            workspace_bytes,
            tensor_ids: (0..=OUTPUT_ID).filter(is_used).collect(),
            _config: config,
            _dependencies: dependencies,
        })))
    }

    fn handle_attribute(&self, name: Name) -> Attribute {
        attribute(name, CUDNN_TYPE_HANDLE, &[self.0.0])
    }

    /// Returns engine configurations for `operations`, best first, and adds what they refer to to `dependencies`.
    fn rank_engine_configs(
        &self,
        operations: &[Descriptor],
        dependencies: &mut Vec<Descriptor>,
    ) -> Result<Vec<Descriptor>> {
        let graph = Descriptor::new(
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                self.handle_attribute(CUDNN_ATTR_OPERATIONGRAPH_HANDLE),
                descriptor_attribute(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operations.iter().collect::<Vec<_>>()),
            ],
        )?;
        let mode = sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A;
        let heuristics = Descriptor::new(
            CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
            &[
                descriptor_attribute(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &[&graph]),
                attribute(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &[mode]),
            ],
        )?;
        let configs = heuristics.get_descriptors(
            CUDNN_ATTR_ENGINEHEUR_RESULTS,
            CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
            MAX_ENGINE_CONFIGS,
        )?;
        dependencies.extend([graph, heuristics]);
        Ok(configs)
    }
}
