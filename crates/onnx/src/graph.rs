//! A graph under construction.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use prost::Message;

use crate::half_precision::convert_layers_to_f16;
use crate::proto;

/// An operator set, and the IR version of the ONNX release that introduced it.
struct Opset {
    version: i64,
    ir_version: i64,
}

/// The first opset whose Pad takes `axes`.
const BASE_OPSET: Opset = Opset { version: 18, ir_version: 8 };
/// The first opset with Gelu. Only a graph with that operator requires it, so that older runtimes load the others.
const GELU_OPSET: Opset = Opset { version: 20, ir_version: 9 };

/// The discriminants are ONNX's `TensorProto.DataType` values.
#[derive(Clone, Copy)]
pub enum ElementType {
    F32 = 1,
    U8 = 2,
    I32 = 6,
    I64 = 7,
    Bool = 9,
    F16 = 10,
    F64 = 11,
}

/// The value of an operator's attribute.
pub enum Attribute {
    Float(f32),
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
}

#[derive(Default)]
pub struct Graph {
    proto: RefCell<proto::Graph>,
    value_count: Cell<usize>,
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub graph: &'a Graph,
    index: usize,
}

/// A value, or a constant that becomes one. `()` is an optional input that is omitted.
pub trait Operand {
    fn name(&self, graph: &Graph) -> String;
}

impl Operand for Value<'_> {
    fn name(&self, _: &Graph) -> String {
        format!("v{}", self.index)
    }
}

impl Operand for () {
    fn name(&self, _: &Graph) -> String {
        String::new()
    }
}

macro_rules! constants {
    ($($type:ty: $element_type:expr),*) => {$(
        impl Operand for $type {
            fn name(&self, graph: &Graph) -> String {
                graph.constant($element_type, &[], &[*self]).name(graph)
            }
        }

        impl<const N: usize> Operand for [$type; N] {
            fn name(&self, graph: &Graph) -> String {
                graph.constant($element_type, &[N], self).name(graph)
            }
        }
    )*};
}

impl Operand for Vec<i64> {
    fn name(&self, graph: &Graph) -> String {
        graph.constant(ElementType::I64, &[self.len()], self).name(graph)
    }
}

constants!(f32: ElementType::F32, f64: ElementType::F64, i32: ElementType::I32, i64: ElementType::I64);

/// Each of `axes` is a length in digits, or the name of a dynamic dimension.
fn make_value_info(name: &str, element_type: ElementType, axes: &[&str]) -> proto::ValueInfo {
    let dimension = |axis: &&str| {
        let dim_value = axis.parse().ok();
        proto::Dimension { dim_value, dim_param: dim_value.is_none().then(|| axis.to_string()) }
    };
    let shape = Some(proto::Shape { dim: axes.iter().map(dimension).collect() });
    let tensor_type = proto::TensorType { elem_type: element_type as i32, shape };
    proto::ValueInfo { name: name.into(), r#type: proto::Type { tensor_type } }
}

/// Lists `node`, and the nodes of its subgraph.
fn list_nested_nodes(node: &proto::Node) -> impl Iterator<Item = &proto::Node> {
    node.attribute.iter().flat_map(|attribute| &attribute.g).flat_map(|graph| &graph.node).chain([node])
}

/// Removes the nodes and initializers that no output of `graph` depends on.
fn remove_unused_nodes(graph: &mut proto::Graph) {
    let mut needed: HashSet<_> = graph.output.iter().map(|output| output.name.clone()).collect();
    graph.node.reverse();
    graph.node.retain(|node| {
        let is_needed = node.output.iter().any(|name| needed.contains(name));
        needed.extend(list_nested_nodes(node).filter(|_| is_needed).flat_map(|node| &node.input).cloned());
        is_needed
    });
    graph.node.reverse();
    graph.initializer.retain(|constant| needed.contains(&constant.name));
}

impl Graph {
    fn new_value(&self) -> Value<'_> {
        Value { graph: self, index: self.value_count.replace(self.value_count.get() + 1) }
    }

    pub(crate) fn create_node(
        operator: &str,
        input: Vec<String>,
        output: Vec<String>,
        attributes: Vec<(&str, Attribute)>,
    ) -> proto::Node {
        let to_proto = |(name, attribute): (&str, Attribute)| {
            let named = proto::Attribute { name: name.into(), ..proto::Attribute::default() };
            match attribute {
                Attribute::Float(value) => proto::Attribute { f: Some(value), r#type: 1, ..named },
                Attribute::Int(value) => proto::Attribute { i: Some(value), r#type: 2, ..named },
                Attribute::Text(text) => proto::Attribute { s: Some(text.into()), r#type: 3, ..named },
                Attribute::Ints(ints) => proto::Attribute { ints, r#type: 7, ..named },
            }
        };
        let attribute = attributes.into_iter().map(to_proto).collect();
        proto::Node { input, output, op_type: operator.into(), attribute }
    }

    fn push_node(&self, operator: &str, input: Vec<String>, output: Vec<String>, attributes: Vec<(&str, Attribute)>) {
        self.proto.borrow_mut().node.push(Self::create_node(operator, input, output, attributes));
    }

    pub fn input(&self, name: &str, element_type: ElementType, axes: &[&str]) -> Value<'_> {
        let value = self.new_value();
        self.proto.borrow_mut().input.push(make_value_info(name, element_type, axes));
        self.push_node("Identity", vec![name.into()], vec![value.name(self)], Vec::new());
        value
    }

    pub fn output(&self, name: &str, element_type: ElementType, axes: &[&str], value: Value) {
        self.proto.borrow_mut().output.push(make_value_info(name, element_type, axes));
        self.push_node("Identity", vec![value.name(self)], vec![name.into()], Vec::new());
    }

    /// Adds an initializer of `shape`. `T` must be the Rust type of `element_type`.
    pub fn constant<T: bytemuck::NoUninit>(
        &self,
        element_type: ElementType,
        shape: &[usize],
        values: &[T],
    ) -> Value<'_> {
        let value = self.new_value();
        let dims = shape.iter().map(|&length| length as i64).collect();
        let name = value.name(self);
        let raw_data = bytemuck::cast_slice(values).into();
        self.proto.borrow_mut().initializer.push(proto::Tensor {
            dims,
            data_type: element_type as i32,
            name,
            raw_data,
        });
        value
    }

    /// Adds a node of `operator`, and returns its `N` outputs.
    pub fn add_node<const N: usize>(
        &self,
        operator: &str,
        inputs: &[&dyn Operand],
        attributes: Vec<(&str, Attribute)>,
    ) -> [Value<'_>; N] {
        let inputs = inputs.iter().map(|input| input.name(self));
        let outputs = std::array::from_fn(|_| self.new_value());
        self.push_node(operator, inputs.collect(), outputs.iter().map(|value| value.name(self)).collect(), attributes);
        outputs
    }

    pub fn concat(&self, parts: impl IntoIterator<Item = impl Operand>, axis: i64) -> Value<'_> {
        let inputs = parts.into_iter().map(|part| part.name(self)).collect();
        let output = self.new_value();
        self.push_node("Concat", inputs, vec![output.name(self)], vec![("axis", Attribute::Int(axis))]);
        output
    }

    /// Adds a Loop node that calls `body` with each index in `0..iteration_count`. Returns the body's outputs, each
    /// concatenated along axis 0 after the corresponding one of `initial_values`.
    pub fn concat_in_loop<'a, Error>(
        &'a self,
        iteration_count: Value<'a>,
        initial_values: &[(ElementType, Value<'a>)],
        body: impl FnOnce(Value<'a>) -> Result<Vec<Value<'a>>, Error>,
    ) -> Result<Vec<Value<'a>>, Error> {
        let first_node = self.proto.borrow().node.len();
        let [index, condition] = [(); 2].map(|()| self.new_value());
        let states = Vec::from_iter(initial_values.iter().map(|_| self.new_value()));
        let next_states =
            Vec::from_iter(states.iter().zip(body(index)?).map(|(&state, part)| self.concat([state, part], 0)));
        let next_condition = condition.apply("Identity", &[]);
        let describe_scalar = |element_type, value: Value| make_value_info(&value.name(self), element_type, &[]);
        let describe_states = |values: &[Value]| {
            Vec::from_iter(values.iter().zip(initial_values).map(|(value, &(element_type, _))| {
                let mut info = describe_scalar(element_type, *value);
                info.r#type.tensor_type.shape = None;
                info
            }))
        };
        let scalar_inputs =
            vec![describe_scalar(ElementType::I64, index), describe_scalar(ElementType::Bool, condition)];
        let mut body = proto::Graph {
            node: self.proto.borrow_mut().node.split_off(first_node),
            name: "body".into(),
            initializer: Vec::new(),
            input: [scalar_inputs, describe_states(&states)].concat(),
            output: [vec![describe_scalar(ElementType::Bool, next_condition)], describe_states(&next_states)].concat(),
        };
        remove_unused_nodes(&mut body);
        let inputs = [iteration_count.name(self), String::new()]
            .into_iter()
            .chain(initial_values.iter().map(|(_, value)| value.name(self)));
        let outputs = Vec::from_iter(initial_values.iter().map(|_| self.new_value()));
        let mut node = Self::create_node(
            "Loop",
            inputs.collect(),
            outputs.iter().map(|value| value.name(self)).collect(),
            Vec::new(),
        );
        node.attribute.push(proto::Attribute {
            name: "body".into(),
            g: Some(body),
            r#type: 5,
            ..proto::Attribute::default()
        });
        self.proto.borrow_mut().node.push(node);
        Ok(outputs)
    }

    /// Makes the layers of the network compute in f16. An Identity node keeps what follows it in f32.
    pub fn convert_layers_to_f16(&self) {
        convert_layers_to_f16(&mut self.proto.borrow_mut());
    }

    /// Serializes the model with `metadata`, omitting nodes and initializers that no output depends on.
    pub fn encode(&self, metadata: &[(&str, String)]) -> Vec<u8> {
        let mut graph = proto::Graph { name: "checkrail".into(), ..self.proto.take() };
        remove_unused_nodes(&mut graph);
        let has_gelu = graph.node.iter().flat_map(list_nested_nodes).any(|node| node.op_type == "Gelu");
        let opset = if has_gelu { GELU_OPSET } else { BASE_OPSET };
        let entry = |(key, value): &(&str, String)| proto::Entry { key: key.to_string(), value: value.clone() };
        let model = proto::Model {
            ir_version: opset.ir_version,
            producer_name: "checkrail".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph,
            opset_import: proto::OperatorSet { version: opset.version },
            metadata_props: metadata.iter().map(entry).collect(),
        };
        model.encode_to_vec()
    }
}
