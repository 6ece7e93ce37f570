//! Sets minijinja up as transformers sets up Jinja for chat templates.

use std::ffi::CString;
use std::{mem, ptr};

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use crate::python;

const NAME: &str = "template";

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self, String> {
        Self::compile(source).map_err(|error| describe(&error))
    }

    pub fn render(&self, variables: serde_json::Value) -> Result<String, String> {
        self.0
            .get_template(NAME)
            .and_then(|template| template.render(to_value(variables)))
            .map_err(|error| describe(&error))
    }

    fn compile(source: &str) -> Result<Self, Error> {
        let syntax = SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?;
        // Jinja reads every kind of line end as "\n", in string literals too.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source = replace_generation_tags(&source, &syntax);

        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value))?));
        environment.set_unknown_method_callback(python::call_method);
        environment.add_filter("string", python::str);
        environment.add_filter("tojson", python::tojson);
        environment.add_filter("trim", python::trim);
        environment.add_test("iterable", is_iterable);
        environment.add_test("sequence", is_sequence);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_template_owned(NAME, source)?;
        Ok(Self(environment))
    }
}

fn describe(error: &Error) -> String {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    match error.line() {
        Some(line) => format!("{cause} (line {line} of the template)"),
        None => cause,
    }
}

/// A `generation` block renders its body in a scope of its own, as an empty `with` block does. Two
/// of those keep the tags' white space control outside and inside of the marks.
fn replace_generation_tags(source: &str, syntax: &SyntaxConfig) -> String {
    let mut result = String::new();
    let mut copied = 0;
    let mut opens_tag = false;
    // The compiler reports a syntax error, so this may just stop at one.
    for (token, span) in tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        if opens_tag && let Token::Ident(name @ ("generation" | "endgeneration")) = token {
            result += &source[copied..span.start_offset as usize];
            result += match name {
                "generation" => "with %}{{ _generation_begin }}{% with",
                _ => "endwith %}{{ _generation_end }}{% endwith",
            };
            copied = span.end_offset as usize;
        }
        opens_tag = matches!(token, Token::BlockStart);
    }
    result + &source[copied..]
}

fn to_value(json: serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(signed), _) => signed.into(),
            (_, Some(unsigned)) => unsigned.into(),
            _ => number.as_f64().into(),
        },
        Json::String(text) => text.into(),
        Json::Array(items) => items.into_iter().map(to_value).collect(),
        Json::Object(members) => {
            Value::from_pairs(members.into_iter().map(|(key, item)| (key, to_value(item))))
        }
    }
}

fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// To Jinja, whatever has a length and items is a sequence.
fn is_sequence(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    match value.kind() {
        Map | Seq | String | Undefined => true,
        Iterable => value.len().is_some(),
        _ => false,
    }
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(python::error(python::str(message)))
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let format = CString::new(format).map_err(|_| python::error("a zero byte in a date format"))?;
    let mut text = vec![0_u8; 256 + 64 * format.count_bytes()];
    let fixed_time = state.lookup("_time").and_then(|time| time.as_i64());
    // SAFETY: all zeros is a valid `tm`, and `strftime` is told the size of its buffer.
    let size = unsafe {
        let mut now: libc::tm = mem::zeroed();
        match fixed_time {
            Some(seconds) => libc::gmtime_r(&seconds, &mut now),
            None => libc::localtime_r(&libc::time(ptr::null_mut()), &mut now),
        };
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &now)
    };
    Ok(String::from_utf8_lossy(&text[..size]).into_owned())
}
