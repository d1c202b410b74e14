//! Users' text in XML.

use checkrail_findings::escape_control_chars;

pub(super) const XML_DECLARATION: &str = "<?xml version=\"1.0\" encoding=\"utf-8\"?>\n";

/// Returns `text` as the content of an element or of an attribute. XML cannot hold control characters at all.
pub(super) fn escape_xml(text: &str) -> String {
    quick_xml::escape::escape(escape_control_chars(text)).into_owned()
}
