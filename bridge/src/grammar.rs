//! Sets llguidance up for a vocabulary, with limits on what one grammar may cost.

use std::sync::Arc;
use std::{panic, thread};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use tokenizers::Result;

/// Each takes a kilobyte or two, and every sequence has its own.
const MAX_LEXER_STATES: usize = 50_000;
/// The compiler recurses along a chain of `$ref`s. Only the pages that it touches take up memory.
const COMPILER_STACK_BYTES: usize = 256 << 20;

pub fn factory(mut tokens: Vec<Vec<u8>>) -> Result<ParserFactory> {
    // llguidance keeps this byte, which no UTF-8 has, for special tokens.
    let special = TokTrie::SPECIAL_TOKEN_MARKER;
    for token in tokens.iter_mut().filter(|token| token.contains(&special)) {
        token.clear();
    }
    let end = tokens.len().try_into()?;
    tokens.push([&[special], b"<end>".as_slice()].concat());
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &tokens);

    // Without the real tokenizer it forces no token, and the model picks how to spell fixed text.
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment)?;
    let limits = factory.quiet().limits_mut();
    limits.max_lexer_states = MAX_LEXER_STATES;
    limits.verbose_errors = false;
    Ok(factory)
}

pub fn matcher(factory: &ParserFactory, lark: &str) -> Result<Matcher> {
    let compile = || {
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark.into()))?;
        let mut matcher = Matcher::new(Ok(parser));
        // Some faults show only now, such as a grammar that matches nothing.
        matcher.compute_mask_or_eos()?;
        Ok(matcher)
    };
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
        let result = builder.spawn_scoped(scope, compile)?.join();
        result.unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
