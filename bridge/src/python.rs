//! The behaviour of Python that templates rely on, where minijinja differs from it or lacks it.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

pub fn error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Python's `str(value)`.
pub fn str(value: &Value) -> String {
    match finite_float(value) {
        Some(number) => float_repr(number),
        None => value.to_string(),
    }
}

fn finite_float(value: &Value) -> Option<f64> {
    if !value.is_number() || value.is_integer() {
        return None;
    }
    f64::try_from(value.clone()).ok().filter(|x| x.is_finite())
}

/// Rust turns to an exponent where Python does, but gives it no plus sign or leading zero.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, exponent)) = text.split_once('e') else {
        return text;
    };
    match exponent.strip_prefix('-') {
        Some(magnitude) => format!("{digits}e-{magnitude:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}

/// Whether `strip(characters)` removes a character. Python counts four controls as spaces.
fn strips(characters: Option<&str>) -> impl Fn(char) -> bool {
    move |character| match characters {
        Some(characters) => characters.contains(character),
        None => character.is_whitespace() || ('\x1c'..='\x1f').contains(&character),
    }
}

pub fn trim(value: &Value, characters: Option<&str>) -> String {
    str(value).trim_matches(strips(characters)).to_owned()
}

pub fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let optional = || from_args::<(Option<&str>,)>(args).map(|args| args.0);
    let required = || from_args::<(&str,)>(args).map(|args| args.0);
    Ok(match (value.as_str(), method) {
        (Some(text), "strip") => text.trim_matches(strips(optional()?)).into(),
        (Some(text), "lstrip") => text.trim_start_matches(strips(optional()?)).into(),
        (Some(text), "rstrip") => text.trim_end_matches(strips(optional()?)).into(),
        (Some(text), "removeprefix") => text.strip_prefix(required()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(required()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let separator = required()?;
            let parts = match text.split_once(separator) {
                Some((before, after)) => [before, separator, after],
                None => [text, "", ""],
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        (Some(text), "rsplit") => {
            let (separator, limit): (&str, Option<i64>) = from_args(args)?;
            let limit = limit.and_then(|limit| usize::try_from(limit).ok());
            let parts = text.rsplitn(limit.map_or(usize::MAX, |limit| limit + 1), separator);
            parts.collect::<Vec<_>>().into_iter().rev().collect()
        }
        _ => pycompat::unknown_method_callback(state, value, method, args)?,
    })
}

/// Python's `json.dumps`, with the arguments and defaults that transformers gives it.
pub fn tojson(value: &Value, ensure_ascii: Option<bool>, named: Kwargs) -> Result<String, Error> {
    let flag = |name| Ok::<_, Error>(named.get::<Option<bool>>(name)?.unwrap_or(false));
    let indent = match named.get::<Option<Value>>("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => Some(" ".repeat(u16::try_from(width)?.into())),
        None => None,
    };
    let separators = match named.get::<Option<Value>>("separators")? {
        Some(pair) => [pair.get_item_by_index(0)?, pair.get_item_by_index(1)?],
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(Value::from),
    };
    let [item_separator, key_separator] = separators.map(|separator| separator.to_string());
    let style = JsonStyle {
        ensure_ascii: flag("ensure_ascii")? || ensure_ascii == Some(true),
        sort_keys: flag("sort_keys")?,
        indent,
        item_separator,
        key_separator,
    };
    named.assert_all_used()?;
    style.value(value, 0)
}

struct JsonStyle {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl JsonStyle {
    /// A namespace can hold itself, and running out of stack would end the process.
    const MAX_DEPTH: usize = 200;

    fn value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > Self::MAX_DEPTH {
            return Err(error("tojson: the value is nested too deeply"));
        }
        Ok(match value.kind() {
            ValueKind::None => "null".to_owned(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => str(value).replace("inf", "Infinity"),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
                let items: Vec<_> = items.collect::<Result<_, _>>()?;
                format!("[{}]", self.join(&items, depth))
            }
            ValueKind::Map => format!("{{{}}}", self.join(&self.members(value, depth)?, depth)),
            kind => return Err(error(format!("tojson: JSON has no {kind} value"))),
        })
    }

    fn members(&self, map: &Value, depth: usize) -> Result<Vec<String>, Error> {
        let mut keys: Vec<Value> = map.try_iter()?.collect();
        if self.sort_keys {
            keys.sort();
        }
        let member = |key: &Value| {
            let name = match key.as_str() {
                Some(name) => self.string(name),
                None => self.string(&self.value(key, depth + 1)?),
            };
            Ok(name + &self.key_separator + &self.value(&map.get_item(key)?, depth + 1)?)
        };
        keys.iter().map(member).collect()
    }

    fn join(&self, items: &[String], depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let outer = format!("\n{}", indent.repeat(depth));
                let inner = format!("{outer}{indent}");
                let body = items.join(&format!("{}{inner}", self.item_separator));
                format!("{inner}{body}{outer}")
            }
            _ => items.join(&self.item_separator),
        }
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte < 0x7f => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
