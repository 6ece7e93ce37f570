//! Loads a tokenizer, and describes everything but its vocabulary in JSON.

use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    Result, Tokenizer, TokenizerImpl,
};

type BpeTokenizer = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub fn load(json: &str) -> Result<Tokenizer> {
    // The reader for any kind of model copies the vocabulary several times to find out the kind.
    let mut tokenizer: Tokenizer = match json.parse::<BpeTokenizer>() {
        Ok(tokenizer) => tokenizer.into(),
        Err(_) => json.parse()?,
    };
    tokenizer.with_padding(None).with_truncation(None)?;
    if let ModelWrapper::BPE(bpe) = tokenizer.get_model()
        && bpe.dropout.is_some()
    {
        let mut bpe = bpe.clone();
        bpe.dropout = None;
        tokenizer.with_model(bpe);
    }
    Ok(tokenizer)
}

fn bpe_options(model: &ModelWrapper) -> Value {
    let ModelWrapper::BPE(bpe) = model else {
        return Value::Null;
    };
    json!({
        "continuing_subword_prefix": bpe.continuing_subword_prefix,
        "end_of_word_suffix": bpe.end_of_word_suffix,
        "byte_fallback": bpe.byte_fallback,
    })
}

pub fn pipeline(tokenizer: &Tokenizer) -> Value {
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    json!({
        "normalizer": tokenizer.get_normalizer(),
        "pre_tokenizer": tokenizer.get_pre_tokenizer(),
        "decoder": tokenizer.get_decoder(),
        "added_tokens": added.values().collect::<Vec<_>>(),
        "bpe": bpe_options(tokenizer.get_model()),
    })
}
