//! Encodes a text in which some spellings of added tokens are to stay text.
//!
//! A character of each is swapped for one that the text lacks while added tokens are matched, and
//! swapped back before the text is split into words.

use std::collections::{HashMap, HashSet};

use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Result, Token, Tokenizer};

/// The two planes for private use, which no normalizer changes.
const FIRST_STAND_IN: char = '\u{F0000}';

struct Disguise {
    text: String,
    originals: HashMap<char, char>,
    /// Pairs of offsets, here and in the original, from which the two texts run alike.
    anchors: Vec<(usize, usize)>,
}

impl Disguise {
    fn new(original: &str, literal: &[u32]) -> Result<Self> {
        let used: HashSet<char> = original.chars().filter(|&c| c >= FIRST_STAND_IN).collect();
        let mut unused = (FIRST_STAND_IN..=char::MAX).filter(|c| !used.contains(c));
        let mut stand_ins = HashMap::new();
        let mut text = String::with_capacity(original.len() + 3 * literal.len());
        let mut anchors = vec![(0, 0)];
        let mut copied = 0;
        for &offset in literal {
            let offset = offset as usize;
            text += original.get(copied..offset).ok_or("a misplaced offset")?;
            let Some(character) = original[offset..].chars().next() else {
                break;
            };
            let stand_in = *stand_ins.entry(character).or_insert_with(|| unused.next());
            text.push(stand_in.ok_or("it holds every character for private use")?);
            copied = offset + character.len_utf8();
            anchors.push((text.len(), copied));
        }
        text += &original[copied..];
        let reverse = |(character, stand_in): (char, Option<char>)| Some((stand_in?, character));
        Ok(Self {
            text,
            originals: stand_ins.into_iter().filter_map(reverse).collect(),
            anchors,
        })
    }

    fn original_offset(&self, offset: usize) -> usize {
        let passed = self.anchors.partition_point(|anchor| anchor.0 <= offset);
        let (here, there) = self.anchors[passed - 1];
        there + (offset - here)
    }
}

/// A vocabulary may have an added token among its own words too, and then it is spelled out.
fn tokenize_word(tokenizer: &Tokenizer, word: &str) -> Result<Vec<Token>> {
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let mut tokens = Vec::new();
    for token in tokenizer.get_model().tokenize(word)? {
        let (begin, end) = token.offsets;
        let spelling = added.get(&token.id).map(|added| added.content.as_str());
        let Some(spelling) = spelling.filter(|&text| word.get(begin..end) == Some(text)) else {
            tokens.push(token);
            continue;
        };
        for (index, character) in spelling.char_indices() {
            let offsets = (begin + index, begin + index + character.len_utf8());
            let parts = tokenizer.get_model().tokenize(&character.to_string())?;
            tokens.extend(parts.into_iter().map(|part| Token { offsets, ..part }));
        }
    }
    Ok(tokens)
}

pub fn encode(
    tokenizer: &Tokenizer,
    text: &str,
    literal: &[u32],
    add_special_tokens: bool,
) -> Result<Encoding> {
    let disguise = Disguise::new(text, literal)?;
    let mut pieces = tokenizer
        .get_added_vocabulary()
        .extract_and_normalize(tokenizer.get_normalizer(), &disguise.text);
    pieces.normalize(|piece| {
        piece.map(|character| *disguise.originals.get(&character).unwrap_or(&character));
        Ok(())
    })?;
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut pieces)?;
    }
    pieces.tokenize(|word| tokenize_word(tokenizer, word.get()))?;

    let mut encoding = pieces.into_encoding(None, 0, OffsetType::Byte)?;
    for (begin, end) in encoding.get_offsets_mut() {
        *begin = disguise.original_offset(*begin);
        *end = disguise.original_offset(*end);
    }
    tokenizer.post_process(encoding, None, add_special_tokens)
}
