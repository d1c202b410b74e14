//! CVAT's XML for images, version 1.1, as a project with a subset for each split.

use checkrail_detect::structures::{Annotation, Segmentation};
use checkrail_engine::{Rect, Size};

use super::dataset::{LabelFiles, Subsets};
use super::xml::{XML_DECLARATION, escape_xml};

const DIFFICULT_DECLARATION: &str = "<attribute><name>difficult</name><mutable>False</mutable><input_type>checkbox</input_type>\
    <default_value>false</default_value><values>false</values></attribute>";

/// Returns the tag and the geometry's attributes of each shape of `object`. Its parts share the `group_id`.
fn list_shapes(object: &Annotation, group_id: usize) -> Vec<(&'static str, String)> {
    let Rect { x1, y1, x2, y2 } = object.rect;
    match (&object.segmentation, object.segmentation.as_ref().and_then(Segmentation::compute_bounds)) {
        (Some(Segmentation::Polygons(polygons)), Some(_)) => Vec::from_iter(polygons.iter().map(|polygon| {
            let points = Vec::from_iter(polygon.iter().map(|[x, y]| format!("{x},{y}"))).join(";");
            let group = if polygons.len() > 1 { format!(r#" group_id="{group_id}""#) } else { String::new() };
            ("polygon", format!(r#"points="{points}"{group}"#))
        })),
        (Some(Segmentation::Mask(mask)), Some(bounds)) => {
            let lengths = Vec::from_iter(mask.to_row_lengths(bounds).iter().map(u64::to_string)).join(", ");
            let Size { width, height } = bounds.size();
            vec![(
                "mask",
                format!(
                    r#"rle="{lengths}" left="{}" top="{}" width="{width}" height="{height}""#,
                    bounds.x1, bounds.y1
                ),
            )]
        }
        _ => vec![("box", format!(r#"xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}""#))],
    }
}

pub(super) fn format_dataset(subsets: &Subsets, classes: &[String]) -> LabelFiles {
    let has_ignored = subsets.values().flatten().flat_map(|image| &image.objects).any(|object| object.is_ignored);
    let attributes = if has_ignored { DIFFICULT_DECLARATION } else { "" };
    let names = Vec::from_iter(classes.iter().map(|name| escape_xml(name)));
    let labels = String::from_iter(
        names
            .iter()
            .map(|name| format!("        <label><name>{name}</name><attributes>{attributes}</attributes></label>\n")),
    );
    let tasks = String::from_iter(
        subsets.keys().map(|name| format!("<task><name>{name}</name><subset>{name}</subset></task>")),
    );
    let subset_names = Vec::from_iter(subsets.keys().copied()).join("\n");
    let mut xml = format!(
        "{XML_DECLARATION}<annotations>\n  <version>1.1</version>\n  <meta>\n    <project>\n      <labels>\n{labels}      </labels>\n      \
         <tasks>{tasks}</tasks>\n      <subsets>{subset_names}</subsets>\n    </project>\n  </meta>\n"
    );
    for (id, image) in subsets.values().flatten().enumerate() {
        let Size { width, height } = image.size;
        let name = escape_xml(&image.get_file_name());
        xml += &format!(
            "  <image id=\"{id}\" name=\"{name}\" subset=\"{}\" width=\"{width}\" height=\"{height}\">\n",
            image.get_subset()
        );
        let source = if image.scores.is_some() { "auto" } else { "file" };
        for (object, group_id) in image.objects.iter().zip(1..) {
            let label = &names[object.class];
            let content = if object.is_ignored { r#"<attribute name="difficult">true</attribute>"# } else { "" };
            for (tag, geometry) in list_shapes(object, group_id) {
                xml += &format!(
                    "    <{tag} label=\"{label}\" source=\"{source}\" occluded=\"0\" {geometry} z_order=\"0\">{content}</{tag}>\n"
                );
            }
        }
        xml += "  </image>\n";
    }
    vec![("annotations.xml".into(), xml + "</annotations>\n")]
}
