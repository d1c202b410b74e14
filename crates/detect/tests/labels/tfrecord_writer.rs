//! Writes TFRecord examples without the protobuf library that the reader uses.

pub struct RecordObject<'a> {
    pub class_text: &'a str,
    pub class_id: u8,
    /// Normalized `[xmin, ymin, xmax, ymax]`.
    pub corners: [f32; 4],
}

// The field numbers of the lists in a `tf.train.Feature`.
const BYTES_LIST: u8 = 1;
const FLOAT_LIST: u8 = 2;
const INT64_LIST: u8 = 3;

/// Returns a length-delimited protobuf field.
fn encode_field(number: u8, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = vec![number << 3 | 2];
    let mut length = bytes.len();
    while length >= 128 {
        encoded.push(length as u8 | 128);
        length >>= 7;
    }
    [&encoded[..], &[length as u8], bytes].concat()
}

fn encode_feature(key: &str, list_type: u8, list: &[u8]) -> Vec<u8> {
    encode_field(1, &[encode_field(1, key.as_bytes()), encode_field(2, &encode_field(list_type, list))].concat())
}

fn append_checksum(bytes: &[u8]) -> Vec<u8> {
    [bytes, &crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
}

/// Returns a framed record with `objects`, and with `image_value` as the feature `image_key`.
pub fn encode_record(image_key: &str, image_value: &[u8], objects: &[RecordObject]) -> Vec<u8> {
    encode_record_with_masks(image_key, image_value, objects, &[])
}

/// Each of `masks` is a PNG file.
pub fn encode_record_with_masks(
    image_key: &str,
    image_value: &[u8],
    objects: &[RecordObject],
    masks: &[&[u8]],
) -> Vec<u8> {
    let mut features = encode_feature(image_key, BYTES_LIST, &encode_field(1, image_value));
    for (index, edge) in ["xmin", "ymin", "xmax", "ymax"].iter().enumerate() {
        let values = Vec::from_iter(objects.iter().flat_map(|object| object.corners[index].to_le_bytes()));
        features.extend(encode_feature(&format!("image/object/bbox/{edge}"), FLOAT_LIST, &encode_field(1, &values)));
    }
    let texts = Vec::from_iter(objects.iter().flat_map(|object| encode_field(1, object.class_text.as_bytes())));
    features.extend(encode_feature("image/object/class/text", BYTES_LIST, &texts));
    let ids = Vec::from_iter(objects.iter().map(|object| object.class_id));
    features.extend(encode_feature("image/object/class/label", INT64_LIST, &encode_field(1, &ids)));
    let encoded_masks = Vec::from_iter(masks.iter().flat_map(|mask| encode_field(1, mask)));
    features.extend(encode_feature("image/object/mask", BYTES_LIST, &encoded_masks));
    let example = encode_field(1, &features);
    [append_checksum(&(example.len() as u64).to_le_bytes()), append_checksum(&example)].concat()
}

/// Returns a record that embeds `image`, with the same box for each `(class_text, class_id)`.
pub fn encode_image_record(image: &[u8], classes: &[(&str, u8)]) -> Vec<u8> {
    let to_object = |&(class_text, class_id)| RecordObject { class_text, class_id, corners: [0.1, 0.25, 0.5, 0.75] };
    encode_record("image/encoded", image, &Vec::from_iter(classes.iter().map(to_object)))
}
