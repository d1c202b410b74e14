//! Converts the layers of an f32 graph to f16.
//!
//! A layer with weights starts an f16 region, which continues through the operators that commonly lie between layers.
//! Everything else, such as box arithmetic that would overflow, stays in f32.

use std::collections::{HashMap, HashSet};

use half::f16;

use crate::{Attribute, ElementType, Graph, proto};

/// Returns the number of leading inputs of `operator` that hold floating-point data, if it can continue an f16 region.
fn count_data_inputs(operator: &str) -> Option<usize> {
    match operator {
        "Add" | "Mul" | "Concat" | "MatMul" | "Conv" | "ConvTranspose" | "Gemm" | "Clip" | "LayerNormalization" => {
            Some(usize::MAX)
        }
        "Relu" | "Gelu" | "Sigmoid" | "HardSigmoid" | "HardSwish" | "Softmax" | "MaxPool" | "GlobalAveragePool"
        | "Resize" | "Transpose" | "Reshape" | "Flatten" | "Unsqueeze" | "Slice" | "Gather" => Some(1),
        _ => None,
    }
}

/// Values beyond the range of f16 saturate.
fn convert_constant(constant: &proto::Tensor, name: String) -> proto::Tensor {
    let limit = f16::MAX.to_f32();
    let values = constant.raw_data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).clamp(-limit, limit));
    let raw_data = values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect();
    proto::Tensor { dims: constant.dims.clone(), data_type: ElementType::F16 as i32, name, raw_data }
}

pub(crate) fn convert_layers_to_f16(graph: &mut proto::Graph) {
    let constant_indices: HashMap<String, usize> =
        graph.initializer.iter().enumerate().map(|(index, constant)| (constant.name.clone(), index)).collect();
    let mut half_values = HashSet::new();
    let mut cast_values = HashSet::new();
    for mut node in std::mem::take(&mut graph.node) {
        let is_constant = |name: &String| constant_indices.contains_key(name);
        let data_count = count_data_inputs(&node.op_type).unwrap_or(0);
        let has_weights = matches!(&*node.op_type, "Conv" | "ConvTranspose" | "Gemm" | "MatMul")
            && node.input.get(1).is_some_and(is_constant);
        let variables = Vec::from_iter(node.input.iter().take(data_count).filter(|name| !is_constant(name)));
        let is_half =
            has_weights || (!variables.is_empty() && variables.iter().all(|name| half_values.contains(*name)));
        for (position, input) in node.input.iter_mut().enumerate() {
            let needs_half = is_half && position < data_count;
            if needs_half == half_values.contains(input) {
                continue;
            }
            let name = format!("{input}_cast");
            let source = std::mem::replace(input, name.clone());
            if !cast_values.insert(name.clone()) {
                continue;
            }
            if let Some(&index) = constant_indices.get(&source) {
                graph.initializer.push(convert_constant(&graph.initializer[index], name));
            } else {
                let element_type = if needs_half { ElementType::F16 } else { ElementType::F32 };
                let attributes = vec![("to", Attribute::Int(element_type as i64))];
                graph.node.push(Graph::create_node("Cast", vec![source], vec![name], attributes));
            }
        }
        half_values.extend(node.output.iter().filter(|_| is_half).cloned());
        graph.node.push(node);
    }
}
