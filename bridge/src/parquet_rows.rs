//! Reads a Parquet file as JSON Lines, with a page of each column in memory at a time.

use std::fs::File;
use std::sync::Arc;

use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::{Type, TypePtr};
use serde_json::{Map, Value, json};
use tokenizers::Result;

/// The rows that are decoded at once, any of which may be long.
const BATCH_ROWS: usize = 32;

fn columns_of(reader: &dyn FileReader) -> &[TypePtr] {
    reader.metadata().file_metadata().schema().get_fields()
}

pub fn column_names(file: File) -> Result<Value> {
    let reader = SerializedFileReader::new(file)?;
    Ok(columns_of(&reader).iter().map(|kind| kind.name()).collect())
}

pub struct ParquetRows {
    schema: Type,
    rows: RowIter<'static>,
}

impl ParquetRows {
    pub fn new(file: File, names: &[String]) -> Result<Self> {
        let reader = SerializedFileReader::new(file)?;
        let is_named = |column: &&TypePtr| names.iter().any(|name| name == column.name());
        let columns = columns_of(&reader).iter().filter(is_named).map(Arc::clone);
        let schema = Type::group_type_builder(reader.metadata().file_metadata().schema().name())
            .with_fields(columns.collect())
            .build()?;
        let rows = RowIter::from_file_into(Box::new(reader))
            .with_batch_size(BATCH_ROWS)
            .project(Some(schema.clone()))?;
        Ok(Self { schema, rows })
    }

    /// Writes nothing after the last row.
    pub fn next_line(&mut self) -> Result<Vec<u8>> {
        let Some(row) = self.rows.next() else {
            return Ok(Vec::new());
        };
        let mut line = serde_json::to_vec(&object_of(&row?, &self.schema))?;
        line.push(b'\n');
        Ok(line)
    }
}

/// A struct has the fields of all rows, and null for those that this one was saved without.
fn object_of(row: &Row, kind: &Type) -> Value {
    let members = row.get_column_iter().zip(kind.get_fields());
    members
        .filter(|((_, field), _)| !matches!(field, Field::Null))
        .map(|((name, field), member)| (name.clone(), value_of(field, member)))
        .collect::<Map<_, _>>()
        .into()
}

/// Today's writers wrap an item in two groups, and older ones in one or none.
fn item_type(list: &Type) -> &Type {
    if list.get_basic_info().converted_type() != ConvertedType::LIST {
        return list;
    }
    let repeated = &list.get_fields()[0];
    let is_item = repeated.is_primitive()
        || repeated.get_fields().len() > 1
        || repeated.name() == "array"
        || repeated.name().ends_with("_tuple");
    if is_item {
        repeated
    } else {
        &repeated.get_fields()[0]
    }
}

fn value_of(field: &Field, kind: &Type) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => json!(value),
        Field::Byte(value) => json!(value),
        Field::Short(value) => json!(value),
        Field::Int(value) => json!(value),
        Field::Long(value) => json!(value),
        Field::UByte(value) => json!(value),
        Field::UShort(value) => json!(value),
        Field::UInt(value) => json!(value),
        Field::ULong(value) => json!(value),
        Field::Float16(value) => json!(value.to_f64()),
        // By its shortest digits, so that 0.1 stays 0.1.
        Field::Float(value) => json!(value.to_string().parse::<f64>().ok()),
        Field::Double(value) => json!(value),
        Field::Str(text) if kind.get_basic_info().converted_type() == ConvertedType::JSON => {
            serde_json::from_str(text).unwrap_or_else(|_| json!(text))
        }
        Field::Str(text) => json!(text),
        // Some writers do not mark their strings. Of a picture, it is enough to know that it is there.
        Field::Bytes(bytes) => match bytes.as_utf8() {
            Ok(text) => json!(text),
            Err(_) => json!({"bytes": bytes.len()}),
        },
        Field::Group(row) => object_of(row, kind),
        Field::ListInternal(list) => {
            let item = item_type(kind);
            let items = list.elements().iter();
            items.map(|field| value_of(field, item)).collect()
        }
        Field::MapInternal(map) => {
            let kinds = kind.get_fields()[0].get_fields();
            let entry = |(key, field): &(Field, Field)| match key {
                Field::Str(name) => (name.clone(), value_of(field, &kinds[1])),
                other => (other.to_string(), value_of(field, &kinds[1])),
            };
            Value::Object(map.entries().iter().map(entry).collect())
        }
        other => json!(other.to_string()),
    }
}
