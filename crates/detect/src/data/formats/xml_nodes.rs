//! Case-insensitive access to XML elements.

use roxmltree::Node;

pub fn is_named(node: &Node, name: &str) -> bool {
    node.tag_name().name().eq_ignore_ascii_case(name)
}

pub fn find_child<'a, 'text>(node: Node<'a, 'text>, name: &str) -> Option<Node<'a, 'text>> {
    node.children().find(|child| is_named(child, name))
}

/// Returns the text of the child element `name`, or an empty string.
pub fn get_child_text<'a>(node: Node<'a, '_>, name: &str) -> &'a str {
    find_child(node, name).and_then(|child| child.text()).unwrap_or_default()
}
