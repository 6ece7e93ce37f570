//! Gives the text of a compressed or a Parquet file, a piece at a time.

use std::fs::File;
use std::io::Read;

use flate2::read::MultiGzDecoder;
use tokenizers::Result;

use crate::parquet_rows::ParquetRows;

const PIECE_BYTES: u64 = 256 << 10;
/// That of `zstd --long=31`, with which large dumps are published.
const LARGEST_WINDOW_BITS: u32 = 31;

pub enum Unpacker {
    Stream(Box<dyn Read>),
    Table(Box<ParquetRows>),
}

impl Unpacker {
    pub fn gzip(file: File) -> Self {
        Self::Stream(Box::new(MultiGzDecoder::new(file)))
    }

    pub fn zstd(file: File) -> Result<Self> {
        let mut decoder = zstd::Decoder::new(file)?;
        decoder.window_log_max(LARGEST_WINDOW_BITS)?;
        Ok(Self::Stream(Box::new(decoder)))
    }

    pub fn next_piece(&mut self) -> Result<Vec<u8>> {
        match self {
            Self::Stream(stream) => {
                let mut piece = Vec::new();
                stream.take(PIECE_BYTES).read_to_end(&mut piece)?;
                Ok(piece)
            }
            Self::Table(rows) => rows.next_line(),
        }
    }
}
