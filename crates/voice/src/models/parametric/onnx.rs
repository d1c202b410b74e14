//! The parametric model and its vocoder as an ONNX graph. Sequences are `[length, C]`.

use checkrail_engine::{ConvGeometry, Params};
use checkrail_findings::{Code, Finding, Result};
use checkrail_onnx::{Attribute, ElementType, Graph, Value};

use super::durations::{DurationLimits, MAX_STATE_FRAME_COUNT};
use super::network::{EMBEDDING_WEIGHT_NAME, FRAME_INPUT_NAME, PITCH_INPUT_SCALE, ParametricModel};
use super::residual_stack::{LAYER_NORM_EPSILON, Layer, Predictor, ResidualStack};
use super::{START_TOKEN_ID, STATE_COUNT};

struct Exporter<'a> {
    graph: &'a Graph,
    params: &'a Params,
}

impl<'a> Exporter<'a> {
    /// Returns the parameter `name` with only its last `rank` axes.
    fn add_param(&self, name: &str, rank: usize) -> Result<Value<'a>> {
        let param = self.params.iter().find(|param| param.name == name);
        let value =
            &param.ok_or_else(|| Finding::error(Code::Internal, format!("no parameter is named {name}")))?.value;
        Ok(self.graph.constant(ElementType::F32, &value.shape()[4 - rank..], &value.to_vec()?))
    }

    fn apply_layer(&self, Layer { name, conv, .. }: &Layer, input: Value<'a>) -> Result<Value<'a>> {
        let add_param = |suffix: &str, rank| self.add_param(&format!("{name}.{suffix}"), rank);
        let normalized = input.apply_with_attributes(
            "LayerNormalization",
            &[&add_param("norm.weight", 1)?, &add_param("norm.bias", 1)?],
            vec![("epsilon", Attribute::Float(LAYER_NORM_EPSILON))],
        );
        let ConvGeometry { dilation: [_, dilation], pad_before: [_, padding], .. } = conv.geometry;
        let output = normalized.apply("Relu", &[]).transpose([1, 0]).unsqueeze([0]).apply_with_attributes(
            "Conv",
            &[&add_param("conv.weight", 3)?.transpose([2, 1, 0]), &add_param("conv.bias", 1)?],
            vec![
                ("dilations", Attribute::Ints(vec![dilation as i64])),
                ("pads", Attribute::Ints(vec![padding as i64; 2])),
            ],
        );
        Ok(output.gather(0, 0_i64).transpose([1, 0]))
    }

    fn apply_stack(&self, stack: &ResidualStack, input: Value<'a>) -> Result<Value<'a>> {
        stack.blocks.iter().try_fold(input, |input, block| Ok(input + self.apply_layer(block, input)?))
    }

    fn apply_predictor(&self, predictor: &Predictor, input: Value<'a>) -> Result<Value<'a>> {
        self.apply_layer(&predictor.output, self.apply_stack(&predictor.stack, input)?)
    }
}

impl ParametricModel {
    /// Returns the index of the first frame after each state, as `round_durations` gives it at a speed of 1.
    fn add_state_ends<'a>(&self, token_ids: Value<'a>, log_durations: Value<'a>) -> Value<'a> {
        let all_ids = Vec::from_iter(0..self.token_kinds.len());
        let look_up = |get_limit: fn(DurationLimits) -> f32| {
            let table = Vec::from_iter(self.list_duration_limits(&all_ids).map(get_limit));
            token_ids.graph.constant(ElementType::F32, &[all_ids.len(), STATE_COUNT], &table).gather(0, token_ids)
        };
        let durations = log_durations.apply("Exp", &[]).min(MAX_STATE_FRAME_COUNT);
        let durations = (durations * durations.indicate_greater(look_up(|limits| limits.threshold)))
            .max(look_up(|limits| limits.minimum));
        let ends = durations.reshape([-1_i64]).cast(ElementType::F64).apply("CumSum", &[&0_i64]);
        (ends + 0.5_f64).cast(ElementType::I64)
    }

    /// Returns a model that maps the `tokens` of one sentence to its `audio`, which ends with `pause_length` zeros.
    pub fn to_onnx(&self, params: &Params, pause_length: usize, metadata: &[(&str, String)]) -> Result<Vec<u8>> {
        let graph = Graph::default();
        let exporter = Exporter { graph: &graph, params };
        let start = graph.constant(ElementType::I64, &[1], &[START_TOKEN_ID as i64]);
        let token_ids = graph.concat([start, graph.input("tokens", ElementType::I64, &["token_count"])], 0);
        let hidden =
            exporter.apply_stack(&self.encoder, exporter.add_param(EMBEDDING_WEIGHT_NAME, 2)?.gather(0, token_ids))?;
        let channels = params[self.state_projection.conv.weight].value.shape()[2];
        let states = exporter.apply_layer(&self.state_projection, hidden)?.reshape([-1, channels as i64]);
        let pitches = exporter.apply_predictor(&self.pitch_predictor, hidden)?.reshape([-1_i64]);
        let ends = self.add_state_ends(token_ids, exporter.apply_predictor(&self.duration_predictor, hidden)?);
        let starts = ends.apply("Pad", &[&[1_i64, 0]]);

        let frame_indices = ends.gather(0, -1_i64).range();
        let has_ended = ends.apply("LessOrEqual", &[&frame_indices.unsqueeze([1])]).cast(ElementType::I64);
        let state_indices = has_ended.apply("ReduceSum", &[&[1_i64]]).reshape([-1_i64]);
        let frame_starts = starts.gather(0, state_indices);
        let durations = (ends.gather(0, state_indices) - frame_starts).cast(ElementType::F32);
        let positions = ((frame_indices - frame_starts) * 2_i64 + 1_i64).cast(ElementType::F32) / durations - 1.0_f32;
        let frame_inputs =
            [positions, durations.apply("Log", &[]), pitches.gather(0, state_indices) * PITCH_INPUT_SCALE];
        let frame_inputs = graph.concat(frame_inputs.map(|input| input.unsqueeze([1])), 1);
        let hidden = states.gather(0, state_indices)
            + frame_inputs.apply("MatMul", &[&exporter.add_param(&format!("{FRAME_INPUT_NAME}.weight"), 2)?])
            + exporter.add_param(&format!("{FRAME_INPUT_NAME}.bias"), 1)?;
        let audio = self.vocoder.add_synthesis_nodes(exporter.apply_predictor(&self.decoder, hidden)?);
        graph.output("audio", ElementType::F32, &["sample_count"], audio.apply("Pad", &[&[0, pause_length as i64]]));
        Ok(graph.encode(metadata))
    }
}
