//! The functions of `bridge.h`, which documents them. All unsafe code that faces C is here.
//!
//! Every function requires that its pointers are live: handles from the matching `_new`, and
//! arrays of the stated size.

mod grammar;
mod literal;
mod parquet_rows;
mod python;
mod template;
mod tokenizer;
mod unpack;

use std::fs::File;
use std::os::fd::{BorrowedFd, RawFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::{ptr, slice, str};

use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};
use parquet_rows::ParquetRows;
use template::Template;
use tokenizers::{AddedToken, Model, Result, Tokenizer};
use unpack::Unpacker;

#[repr(C)]
struct BridgeText {
    data: *const u8,
    size: usize,
}

impl BridgeText {
    unsafe fn as_str(&self) -> Result<&str> {
        Ok(str::from_utf8(unsafe { borrow(self.data, self.size) })?)
    }
}

#[repr(C)]
struct BridgeResult {
    data: *mut u8,
    size: usize,
    ok: bool,
}

/// An empty C++ span may hold a null pointer, which a Rust slice may not.
unsafe fn borrow<'a, T>(data: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    unsafe { slice::from_raw_parts(data, count) }
}

/// Runs a call, and turns an error or a panic into a message.
fn guarded<T: Into<Vec<u8>>>(call: impl FnOnce() -> Result<T>) -> BridgeResult {
    // The caller reports failures, so Rust's own hook must not print them.
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| panic::set_hook(Box::new(|_| {})));

    let (bytes, ok) = match panic::catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(output)) => (output.into(), true),
        Ok(Err(error)) => (error.to_string().into_bytes(), false),
        Err(payload) => {
            let formatted = payload.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or_else(|| payload.downcast_ref::<&str>().copied());
            (message.unwrap_or("a panic").into(), false)
        }
    };
    let size = bytes.len();
    let data = Box::into_raw(bytes.into_boxed_slice()).cast();
    BridgeResult { data, size, ok }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_result_free(result: BridgeResult) {
    drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(result.data, result.size)) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_tokenizer_new(
    json: BridgeText,
    handle: &mut Option<Box<Tokenizer>>,
) -> BridgeResult {
    guarded(|| {
        *handle = Some(Box::new(tokenizer::load(unsafe { json.as_str() }?)?));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn bridge_tokenizer_free(_handle: Option<Box<Tokenizer>>) {}

#[unsafe(no_mangle)]
extern "C" fn bridge_tokenizer_pipeline(handle: &Tokenizer) -> BridgeResult {
    guarded(|| Ok(tokenizer::pipeline(handle).to_string()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_tokenizer_add_tokens(
    handle: &mut Tokenizer,
    json: BridgeText,
    split_special_tokens: bool,
) -> BridgeResult {
    guarded(|| {
        let tokens: Vec<AddedToken> = serde_json::from_str(unsafe { json.as_str() }?)?;
        handle.add_tokens(tokens)?;
        handle.set_encode_special_tokens(split_special_tokens);
        Ok("")
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_tokenizer_encode(
    handle: &Tokenizer,
    text: BridgeText,
    offsets: *const u32,
    count: usize,
    add_special_tokens: bool,
) -> BridgeResult {
    guarded(|| {
        let text = unsafe { text.as_str() }?;
        let encoding = match unsafe { borrow(offsets, count) } {
            [] => handle.encode_fast(text, add_special_tokens)?,
            offsets => literal::encode(handle, text, offsets, add_special_tokens)?,
        };
        let bytes = encoding.get_ids().iter().flat_map(|id| id.to_ne_bytes());
        Ok(bytes.collect::<Vec<u8>>())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_tokenizer_locate(
    handle: &Tokenizer,
    text: BridgeText,
    offsets: *const u32,
    count: usize,
    add_special_tokens: bool,
) -> BridgeResult {
    guarded(|| {
        let text = unsafe { text.as_str() }?;
        let encoding = match unsafe { borrow(offsets, count) } {
            [] => handle.encode(text, add_special_tokens)?,
            offsets => literal::encode(handle, text, offsets, add_special_tokens)?,
        };
        let mut bytes = Vec::new();
        for (&id, &(begin, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            for number in [id, begin.try_into()?, end.try_into()?] {
                bytes.extend(number.to_ne_bytes());
            }
        }
        Ok(bytes)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_tokenizer_decode(
    handle: &Tokenizer,
    ids: *const u32,
    count: usize,
    skip_special_tokens: bool,
) -> BridgeResult {
    guarded(|| handle.decode(unsafe { borrow(ids, count) }, skip_special_tokens))
}

#[unsafe(no_mangle)]
extern "C" fn bridge_tokenizer_spelling(handle: &Tokenizer, id: u32) -> BridgeResult {
    guarded(|| {
        let shown = |token: &String| !handle.get_added_vocabulary().is_special_token(token);
        Ok(handle.id_to_token(id).filter(shown).unwrap_or_default())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_vocabulary_contains(handle: &Tokenizer, token: BridgeText) -> bool {
    unsafe { token.as_str() }.is_ok_and(|token| handle.get_model().token_to_id(token).is_some())
}

#[unsafe(no_mangle)]
extern "C" fn bridge_vocabulary_longest_bytes(handle: &Tokenizer) -> usize {
    let vocabulary = handle.get_model().get_vocab();
    vocabulary.keys().map(String::len).max().unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_template_new(
    source: BridgeText,
    handle: &mut Option<Box<Template>>,
) -> BridgeResult {
    guarded(|| {
        *handle = Some(Box::new(Template::new(unsafe { source.as_str() }?)?));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn bridge_template_free(_handle: Option<Box<Template>>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_template_render(
    handle: &Template,
    variables: BridgeText,
) -> BridgeResult {
    guarded(|| Ok(handle.render(serde_json::from_str(unsafe { variables.as_str() }?)?)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_grammar_compiler_new(
    tokens: *const BridgeText,
    count: usize,
    handle: &mut Option<Box<ParserFactory>>,
) -> BridgeResult {
    guarded(|| {
        let bytes = |token: &BridgeText| unsafe { borrow(token.data, token.size) }.to_vec();
        let tokens = unsafe { borrow(tokens, count) }.iter().map(bytes).collect();
        *handle = Some(Box::new(grammar::factory(tokens)?));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn bridge_grammar_compiler_free(_handle: Option<Box<ParserFactory>>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_matcher_new(
    compiler: &ParserFactory,
    lark: BridgeText,
    handle: &mut Option<Box<Matcher>>,
) -> BridgeResult {
    guarded(|| {
        let lark = unsafe { lark.as_str() }?;
        *handle = Some(Box::new(grammar::matcher(compiler, lark)?));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn bridge_matcher_copy(
    original: &Matcher,
    handle: &mut Option<Box<Matcher>>,
) -> BridgeResult {
    guarded(|| {
        *handle = Some(Box::new(original.deep_clone()));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn bridge_matcher_free(_handle: Option<Box<Matcher>>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_matcher_mask(
    handle: &mut Matcher,
    words: *mut u32,
    count: usize,
) -> BridgeResult {
    guarded(|| {
        let mask = handle.compute_mask_or_eos()?;
        unsafe { slice::from_raw_parts_mut(words, count) }
            .copy_from_slice(&mask.as_slice()[..count]);
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn bridge_matcher_accept(handle: &mut Matcher, id: u32) -> BridgeResult {
    guarded(|| Ok(handle.consume_token(id).map(|()| "")?))
}

#[unsafe(no_mangle)]
extern "C" fn bridge_matcher_allows(handle: &mut Matcher, id: u32) -> bool {
    handle.validate_tokens(&[id]).is_ok_and(|count| count == 1)
}

#[unsafe(no_mangle)]
extern "C" fn bridge_matcher_forced(handle: &mut Matcher, first: &mut u32) -> usize {
    let bytes = handle.compute_ff_bytes();
    let spell = |environment: TokEnv| environment.tok_trie().greedy_tokenize(&bytes);
    let tokens = handle.tok_env().map(spell).unwrap_or_default();
    *first = tokens.first().copied().unwrap_or_default();
    tokens.len()
}

#[unsafe(no_mangle)]
extern "C" fn bridge_matcher_complete(handle: &Matcher) -> bool {
    handle.is_stopped() && !handle.is_error()
}

/// The copy shares the caller's position in the file.
unsafe fn copy_of(descriptor: RawFd) -> Result<File> {
    let borrowed = unsafe { BorrowedFd::borrow_raw(descriptor) };
    Ok(borrowed.try_clone_to_owned()?.into())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_gzip_new(
    descriptor: RawFd,
    handle: &mut Option<Box<Unpacker>>,
) -> BridgeResult {
    guarded(|| {
        *handle = Some(Box::new(Unpacker::gzip(unsafe { copy_of(descriptor) }?)));
        Ok("")
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_zstd_new(
    descriptor: RawFd,
    handle: &mut Option<Box<Unpacker>>,
) -> BridgeResult {
    guarded(|| {
        *handle = Some(Box::new(Unpacker::zstd(unsafe { copy_of(descriptor) }?)?));
        Ok("")
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_parquet_columns(descriptor: RawFd) -> BridgeResult {
    guarded(|| Ok(parquet_rows::column_names(unsafe { copy_of(descriptor) }?)?.to_string()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bridge_parquet_new(
    descriptor: RawFd,
    columns: BridgeText,
    handle: &mut Option<Box<Unpacker>>,
) -> BridgeResult {
    guarded(|| {
        let names: Vec<String> = serde_json::from_str(unsafe { columns.as_str() }?)?;
        let rows = ParquetRows::new(unsafe { copy_of(descriptor) }?, &names)?;
        *handle = Some(Box::new(Unpacker::Table(Box::new(rows))));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn bridge_unpacker_free(_handle: Option<Box<Unpacker>>) {}

#[unsafe(no_mangle)]
extern "C" fn bridge_unpacker_next(handle: &mut Unpacker) -> BridgeResult {
    guarded(|| handle.next_piece())
}
