//! A schemaless parser for the protobuf text format, in which the Object Detection API writes configs and label maps.

use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use checkrail_findings::{Code, Finding, Result};

const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Field {
    pub name: String,
    pub line: usize,
    /// A string, a number or an identifier; `None` for a nested message.
    pub value: Option<String>,
    pub fields: Vec<Field>,
}

struct Parser<'a> {
    characters: Peekable<Chars<'a>>,
    line: usize,
}

type ParseResult<T> = std::result::Result<T, String>;

impl Parser<'_> {
    /// Skips whitespace and comments, and returns the next character.
    fn peek(&mut self) -> Option<char> {
        while let Some(character) = self.characters.next_if(|&character| character.is_whitespace() || character == '#')
        {
            self.line += usize::from(character == '\n');
            while character == '#' && self.characters.next_if(|&character| character != '\n').is_some() {}
        }
        self.characters.peek().copied()
    }

    fn consume_any_of(&mut self, characters: &str) -> Option<char> {
        self.peek().and_then(|_| self.characters.next_if(|&character| characters.contains(character)))
    }

    fn parse_token(&mut self, expected: &str) -> ParseResult<String> {
        let next = self.peek();
        let token: String = std::iter::from_fn(|| {
            self.characters.next_if(|&character| character.is_alphanumeric() || "_-+.".contains(character))
        })
        .collect();
        match next {
            _ if !token.is_empty() => Ok(token),
            Some(quote @ ('“' | '”' | '‘' | '’')) => {
                Err(format!("found the curly quote {quote}, expected a straight quote"))
            }
            Some(other) => Err(format!("found `{other}`, expected {expected}")),
            None => Err(format!("found the end of the file, expected {expected}")),
        }
    }

    /// Parses the octal escapes of one non-ASCII UTF-8 character, such as `303\251`, after their first backslash.
    fn parse_octal_escape(&mut self) -> Option<char> {
        let lookahead: String = self.characters.clone().take(15).collect();
        let bytes: Vec<u8> =
            lookahead.split('\\').map_while(|part| u8::from_str_radix(part.get(..3)?, 8).ok()).collect();
        let character = bytes.utf8_chunks().next()?.valid().chars().next().filter(|character| !character.is_ascii())?;
        self.characters.nth(4 * character.len_utf8() - 2).map(|_| character)
    }

    /// Appends a string up to the closing `quote` to `text`. A backslash that starts no escape is kept, as in a Windows
    /// path.
    fn parse_string(&mut self, quote: char, text: &mut String) -> ParseResult<()> {
        loop {
            match self.characters.next_if(|&character| character != '\n').ok_or("this string has no closing quote")? {
                character if character == quote => return Ok(()),
                '\\' => text.push(
                    self.parse_octal_escape()
                        .or_else(|| self.characters.next_if(|&next| "\\\"'".contains(next)))
                        .unwrap_or('\\'),
                ),
                character => text.push(character),
            }
        }
    }

    fn parse_value(&mut self, name: &str, depth: usize) -> ParseResult<Field> {
        let opening = self.consume_any_of("{<");
        let mut field = Field { name: name.into(), line: self.line, ..Field::default() };
        if let Some(opening) = opening {
            field.fields = self.parse_fields(depth + 1)?;
            let closing = if opening == '{' { "}" } else { ">" };
            self.consume_any_of(closing)
                .ok_or_else(|| format!("`{name}`, which opens on line {}, has no closing `{closing}`", field.line))?;
        } else if matches!(self.peek(), Some('"' | '\'')) {
            let text = field.value.insert(String::new());
            while let Some(quote) = self.consume_any_of("\"'") {
                self.parse_string(quote, text)?;
                if self.characters.peek().is_some_and(|next| next.is_alphanumeric()) {
                    return Err(format!("the string of `{name}` continues after its closing quote"));
                }
            }
        } else {
            field.value = Some(self.parse_token(&format!("the value of `{name}`"))?);
            // The token that was parsed as the value is the next field's name.
            if self.characters.peek() == Some(&':') {
                return Err(format!("`{name}` has no value, or its string has no quotes"));
            }
        }
        Ok(field)
    }

    fn parse_fields(&mut self, depth: usize) -> ParseResult<Vec<Field>> {
        let mut fields = Vec::new();
        if depth > MAX_DEPTH {
            return Err(format!("messages are nested more than {MAX_DEPTH} deep"));
        }
        while self.peek().is_some_and(|next| depth == 0 || !"}>".contains(next)) {
            let name = self.parse_token("a name")?;
            self.consume_any_of(":");
            if self.consume_any_of("[").is_some() {
                while self.consume_any_of("]").is_none() {
                    fields.push(self.parse_value(&name, depth)?);
                    self.consume_any_of(",");
                }
            } else {
                fields.push(self.parse_value(&name, depth)?);
            }
            self.consume_any_of(",;");
        }
        Ok(fields)
    }
}

/// Returns whether the first field of `text` is a message with one of `names`.
pub fn starts_with_message(text: &str, names: &[&str]) -> bool {
    let mut parser = Parser { characters: text.chars().peekable(), line: 1 };
    let has_name = parser.parse_token("").is_ok_and(|name| names.contains(&&*name));
    parser.consume_any_of(":");
    has_name && parser.consume_any_of("{<").is_some()
}

/// Returns the top-level fields of `text`. A list becomes one field for each element.
pub fn parse(path: &Path, text: &str) -> Result<Vec<Field>> {
    let mut parser = Parser { characters: text.chars().peekable(), line: 1 };
    parser.parse_fields(0).map_err(|cause| {
        let finding = Finding::error(Code::BadConfig, cause).file(path).place(format!("line {}", parser.line));
        finding.hint("write `name: value` and `name { ... }`, with strings in straight quotes")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_fields(fields: &[Field]) -> String {
        fields
            .iter()
            .map(|field| {
                format!(
                    "{}={} ",
                    field.name,
                    field.value.clone().unwrap_or(format!("({})", format_fields(&field.fields)))
                )
            })
            .collect()
    }

    #[test]
    fn parses_every_field_syntax() {
        let text = "# a { comment\na: { b: [1e-8, .5,], c: 'it\\'s' \"#\"; d < e: ON > }\nf: \"C:\\new\\2018\\\\x \\303\\251\"";
        assert_eq!(
            format_fields(&parse(Path::new(""), text).unwrap()),
            "a=(b=1e-8 b=.5 c=it's# d=(e=ON ) ) f=C:\\new\\2018\\x é "
        );
    }

    #[test]
    fn errors_report_the_line() {
        let cases = [
            ("a {\nb: “x”", 2, "curly"),
            ("a {\n b {}\n", 3, "line 1"),
            ("a:\nb: 1", 2, "`a` has no value"),
            ("a: ''C:/x'", 1, "continues"),
            ("a: 1\n}", 2, "`}`"),
            ("a: 'x\n", 1, "quote"),
            (&"a {".repeat(99), 1, "64"),
        ];
        for (text, line, cause) in cases {
            let error = parse(Path::new(""), text).unwrap_err();
            assert!(error.place == format!("line {line}") && error.message.contains(cause), "{error}");
        }
    }
}
