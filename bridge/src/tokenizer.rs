//! Loads a tokenizer, and moves everything but its vocabulary to and from JSON.

use serde_json::{Value, from_value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Result, Tokenizer, TokenizerImpl,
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
    Ok(tokenizer)
}

fn bpe_options(model: &ModelWrapper) -> Value {
    let ModelWrapper::BPE(bpe) = model else {
        return Value::Null;
    };
    json!({
        "dropout": bpe.dropout,
        "unk_token": bpe.unk_token,
        "continuing_subword_prefix": bpe.continuing_subword_prefix,
        "end_of_word_suffix": bpe.end_of_word_suffix,
        "fuse_unk": bpe.fuse_unk,
        "byte_fallback": bpe.byte_fallback,
        "ignore_merges": bpe.ignore_merges,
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

pub fn set_pipeline(tokenizer: &mut Tokenizer, pipeline: &Value) -> Result<()> {
    let options = &pipeline["bpe"];
    if let ModelWrapper::BPE(bpe) = tokenizer.get_model()
        && *options != bpe_options(tokenizer.get_model())
    {
        let option = |name: &str| options[name].clone();
        let mut bpe = bpe.clone();
        bpe.dropout = from_value(option("dropout"))?;
        bpe.unk_token = from_value(option("unk_token"))?;
        bpe.continuing_subword_prefix = from_value(option("continuing_subword_prefix"))?;
        bpe.end_of_word_suffix = from_value(option("end_of_word_suffix"))?;
        bpe.fuse_unk = from_value(option("fuse_unk"))?;
        bpe.byte_fallback = from_value(option("byte_fallback"))?;
        bpe.ignore_merges = from_value(option("ignore_merges"))?;
        tokenizer.with_model(bpe);
    }

    let part = |name: &str| pipeline[name].clone();
    let normalizer: Option<NormalizerWrapper> = from_value(part("normalizer"))?;
    let pre_tokenizer: Option<PreTokenizerWrapper> = from_value(part("pre_tokenizer"))?;
    let decoder: Option<DecoderWrapper> = from_value(part("decoder"))?;
    let added_tokens: Vec<AddedToken> = from_value(part("added_tokens"))?;
    tokenizer
        .with_normalizer(normalizer)?
        .with_pre_tokenizer(pre_tokenizer)
        .with_decoder(decoder)
        .add_tokens(added_tokens)?;
    Ok(())
}
