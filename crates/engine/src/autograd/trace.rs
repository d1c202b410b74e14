//! Export to ONNX by tracing: a model runs on placeholders, and each operation records how to write its node.
//!
//! The nodes of the fused layers, of attention and of `flatten_tokens` accept any image size. Operations that take a
//! shape, such as `reshape`, store it as a constant, so a model that uses them is traced at its real input size.
//!
//! A *static* export is traced on one image of the real size. Every axis but the batch is then a constant.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use checkrail_onnx::{ElementType, Graph, Value};

use crate::{Backend, ComputeType, Error, Params, Reference, Result, Shape, Tensor, Var, cpu};

/// The fastest CPU back end that computes in f32, as an ONNX graph does.
pub fn get_export_backend() -> &'static dyn Backend {
    static BACKEND: LazyLock<Option<Arc<dyn Backend>>> = LazyLock::new(|| {
        let mut backends = cpu::variants().into_iter().map(|variant| variant.backend);
        backends.find(|backend| backend.compute_type() == ComputeType::F32)
    });
    BACKEND.as_deref().unwrap_or(&Reference)
}

/// The axis order of a value in the ONNX graph. The engine's tensors are NHWC, and ONNX's convolutions need NCHW.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TracedLayout {
    Nhwc,
    Nchw,
}

impl TracedLayout {
    /// The position of the engine's `axis` in this layout.
    pub fn onnx_axis(self, axis: usize) -> i64 {
        if self == Self::Nhwc { axis as i64 } else { [0, 2, 3, 1][axis] }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct TracedValue<'a> {
    pub value: Value<'a>,
    pub layout: TracedLayout,
}

impl<'a> TracedValue<'a> {
    pub fn nhwc(value: Value<'a>) -> Self {
        Self { value, layout: TracedLayout::Nhwc }
    }

    pub fn nchw(value: Value<'a>) -> Self {
        Self { value, layout: TracedLayout::Nchw }
    }

    pub fn to_layout(self, layout: TracedLayout) -> Value<'a> {
        match (self.layout, layout) {
            (TracedLayout::Nhwc, TracedLayout::Nchw) => self.value.transpose([0, 3, 1, 2]),
            (TracedLayout::Nchw, TracedLayout::Nhwc) => self.value.transpose([0, 2, 3, 1]),
            _ => self.value,
        }
    }

    pub fn to_nhwc(self) -> Value<'a> {
        self.to_layout(TracedLayout::Nhwc)
    }

    pub fn to_nchw(self) -> Value<'a> {
        self.to_layout(TracedLayout::Nchw)
    }
}

/// Adds an operation's nodes to the exporter's graph, given the values of its inputs.
type ExportFn = dyn for<'a> Fn(&mut TraceExporter<'a>, &[TracedValue<'a>]) -> Result<TracedValue<'a>> + Send + Sync;

pub(super) struct TraceNode {
    inputs: Vec<Arc<TraceNode>>,
    /// `None` for an operation without an ONNX node.
    export: Option<Box<ExportFn>>,
}

impl TraceNode {
    /// A value that depends on no placeholder, such as a parameter, is stored in the graph.
    fn from_constant(tensor: Tensor) -> Self {
        let export: Box<ExportFn> = Box::new(move |exporter, _| {
            Ok(TracedValue::nhwc(exporter.graph.constant(ElementType::F32, &tensor.shape(), &tensor.to_vec()?)))
        });
        Self { inputs: Vec::new(), export: Some(export) }
    }
}

/// Frees the nodes that only this one holds in a loop, since recursion would need a stack frame for each layer.
impl Drop for TraceNode {
    fn drop(&mut self) {
        while let Some(input) = self.inputs.pop() {
            if let Some(mut input) = Arc::into_inner(input) {
                self.inputs.append(&mut input.inputs);
            }
        }
    }
}

impl Var {
    /// Marks this value as computed from `inputs`. It is traced if any of them is.
    pub(crate) fn with_trace_inputs(self, inputs: &[&Self]) -> Self {
        let to_node = |input: &&Self| {
            input.trace.clone().unwrap_or_else(|| TraceNode::from_constant(input.tensor.clone()).into())
        };
        let is_traced = inputs.iter().any(|input| input.trace.is_some());
        let trace = is_traced.then(|| TraceNode { inputs: inputs.iter().map(to_node).collect(), export: None }.into());
        Self { trace, ..self }
    }

    /// Sets the ONNX node of the operation that has just been recorded with this output.
    pub(crate) fn with_onnx(
        self,
        export: impl for<'a> Fn(&mut TraceExporter<'a>, &[TracedValue<'a>]) -> Result<TracedValue<'a>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let trace =
            self.trace.map(|node| TraceNode { inputs: node.inputs.clone(), export: Some(Box::new(export)) }.into());
        Self { trace, ..self }
    }
}

/// Writes traced variables into an ONNX graph.
pub struct TraceExporter<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) params: &'a Params,
    pub is_static: bool,
    /// Each entry holds its node, so that no other node can reuse the address.
    exported: HashMap<*const TraceNode, (Arc<TraceNode>, TracedValue<'a>)>,
    constants: HashMap<String, Vec<Value<'a>>>,
}

impl<'a> TraceExporter<'a> {
    pub fn new(graph: &'a Graph, params: &'a Params) -> Self {
        Self { graph, params, is_static: false, exported: HashMap::new(), constants: HashMap::new() }
    }

    /// Returns f32 zeros of `shape` = `[N, H, W, C]` that stand for the NCHW `value` in the trace.
    pub fn create_placeholder(&mut self, value: Value<'a>, shape: Shape) -> Result<Var> {
        self.register_placeholder(TracedValue::nchw(value), shape)
    }

    /// [`create_placeholder`](Self::create_placeholder) for a `value` in the engine's axis order.
    pub fn create_nhwc_placeholder(&mut self, value: Value<'a>, shape: Shape) -> Result<Var> {
        self.register_placeholder(TracedValue::nhwc(value), shape)
    }

    fn register_placeholder(&mut self, value: TracedValue<'a>, shape: Shape) -> Result<Var> {
        let node = Arc::new(TraceNode { inputs: Vec::new(), export: None });
        self.exported.insert(Arc::as_ptr(&node), (node.clone(), value));
        Ok(Var { trace: Some(node), ..Var::constant(Tensor::full(shape, 0.0)?) })
    }

    /// Adds the nodes that compute `output` from the placeholders, and returns its NCHW value.
    pub fn export(&mut self, output: &Var) -> Result<Value<'a>> {
        Ok(self.export_trace(output)?.to_nchw())
    }

    /// [`export`](Self::export), with the result in the engine's axis order.
    pub fn export_nhwc(&mut self, output: &Var) -> Result<Value<'a>> {
        Ok(self.export_trace(output)?.to_nhwc())
    }

    /// Returns the ONNX node of a reshape of `input` to `shape`, whose axis 0 grows with the batch in a static export.
    pub(crate) fn export_reshape(&self, input: Value<'a>, shape: Shape) -> TracedValue<'a> {
        let mut lengths = shape.map(|length| length as i64);
        if self.is_static {
            lengths[0] = -1;
        }
        TracedValue::nhwc(input.reshape(lengths))
    }

    fn get_exported(&self, node: &Arc<TraceNode>) -> Option<TracedValue<'a>> {
        self.exported.get(&Arc::as_ptr(node)).map(|&(_, value)| value)
    }

    /// Visits the nodes in post-order. The stack is explicit, since a trace is as deep as the model has operations.
    fn export_trace(&mut self, output: &Var) -> Result<TracedValue<'a>> {
        let root = output.trace.as_ref().ok_or(Error::Untraced)?;
        let mut stack = vec![root];
        while let Some(node) = stack.pop() {
            if let Some(input) = node.inputs.iter().find(|input| self.get_exported(input).is_none()) {
                stack.extend([node, input]);
            } else if self.get_exported(node).is_none() {
                let inputs: Vec<_> = node.inputs.iter().filter_map(|input| self.get_exported(input)).collect();
                let value = node.export.as_ref().ok_or(Error::Untraced)?(self, &inputs)?;
                self.exported.insert(Arc::as_ptr(node), (node.clone(), value));
            }
        }
        self.get_exported(root).ok_or(Error::Untraced)
    }

    /// Calls `export` once for each `key`, so that a layer that runs several times stores its weights once.
    pub(crate) fn get_or_export_constants(
        &mut self,
        key: String,
        export: impl FnOnce(&Self) -> Result<Vec<Value<'a>>>,
    ) -> Result<Vec<Value<'a>>> {
        if let Some(constants) = self.constants.get(&key) {
            return Ok(constants.clone());
        }
        let constants = export(self)?;
        self.constants.insert(key, constants.clone());
        Ok(constants)
    }
}
