#include "formats/data/data_file.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>
#include <sys/stat.h>

#include <string>
#include <vector>

#include "support/input_error.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

// Each row as "prompt|completion".
std::vector<std::string> rows_in(const std::string& name, std::string_view bytes) {
  const TempDir folder;
  const DataFile file(folder.write(name, bytes));
  std::vector<std::string> rows;
  for (int64_t index = 0; index < file.size(); ++index) {
    const auto row = std::get<TextRow>(file.row(index));
    rows.push_back(row.prompt + "|" + row.completion);
  }
  return rows;
}

auto reading(const std::string& name, const std::string& bytes) {
  return [=] { rows_in(name, bytes); };
}

std::string replaced(std::string_view text, char from, std::string_view to) {
  std::string result;
  for (const char character : text) {
    result += character == from ? to : std::string_view(&character, 1);
  }
  return result;
}

std::string any_text_of(const std::vector<std::string>& pieces) {
  std::string text;
  for (const auto& piece :
       *rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(pieces))) {
    text += piece;
  }
  return text;
}

TEST(DataFile, ReadsJsonRowsHoweverTheyAreLaidOut) {
  const std::string one = R"({"text": "a}\"{\\", "id": {"x": [{}, {}]}})";
  const std::string two = R"({"messages": null, "prompt": "p", "completion": "c"})";
  for (const std::string& bytes : {
           fmt::format("{}\n{}\n", one, two),
           fmt::format("\uFEFF\r\n{}\r\n \r\n\uFEFF{}", one, two),
           fmt::format("{}\r{}\r", one, two),
           fmt::format("[{},{}]", one, two),
           "[\n" + replaced(one, ',', ",\n") + ",\n" + replaced(two, ',', ",\n") + "\n]\n",
       }) {
    for (const char* name : {"rows.json", "rows.JSONL", "rows.txt", "rows"}) {
      EXPECT_THAT(rows_in(name, bytes), ElementsAre(R"(|a}"{\)", "p|c")) << name << bytes;
    }
  }
}

TEST(DataFile, NamesTheLineOfBrokenJson) {
  const std::string good = "{\"text\": \"a\"}\r\n\r\n";
  for (const char* bad : {R"({"text": "a")", R"({"text": "a)", R"({"text": "a",)", "{'text': 'a'}",
                          R"({"text": "a"}})", "[1]", "text", R"({"text": 5})", "{}"}) {
    const std::string bytes = fmt::format("{0}{1}\n{0}", good, bad);
    EXPECT_THAT(reading("d.jsonl", bytes), refuses_with("d.jsonl:3: ")) << bad;
  }
  EXPECT_THAT(reading("d.json", "[\n {\"text\": \"a\"},\n {\n  \"text\": a\n }\n]"),
              refuses_with("d.json:3: not valid JSON at line 4, column 11"));
  EXPECT_THAT(reading("d.json", R"([{"text": "a"},)"), refuses_with("ends before its array"));
  EXPECT_THAT(reading("d.jsonl", R"({"question": "a", "text": null})"),
              refuses_with(R"(but this one has "question")"));
}

TEST(DataFile, ReadsCsvAsSpreadsheetsAndDataFramesSaveIt) {
  for (const char* bytes : {
           "prompt,completion\n\"a, \"\"b\"\"\",\"c\nd\"\ne,\n",
           "\xEF\xBB\xBFPrompt;Completion\r\n\"a, \"\"b\"\"\";\"c\r\nd\"\r\n;\r\ne;",
           "sep=;\nMy data;;\n\nprompt;completion;\na, \"b\";\"c\nd\";\ne;;\n",
           "\tprompt\tcompletion\n0\ta, \"b\"\t\"c\nd\"\n\n1\te\t\n",
           "prompt, completion\n\"a, \"\"b\"\"\", \"c\nd\"\nprompt, completion\ne,\n",
       }) {
    EXPECT_THAT(rows_in("d.csv", bytes), ElementsAre("a, \"b\"|c\nd", "e|")) << bytes;
  }
  EXPECT_THAT(rows_in("d.csv", "text\none, two; three\n"), ElementsAre("|one, two; three"));
  EXPECT_THAT(rows_in("d.txt", "prompt\tcompletion\na\tb\n"), ElementsAre("a|b"));
}

TEST(DataFile, NamesTheLineOfABrokenCsvRow) {
  const std::string start = "prompt,completion\n\"a\nb\",c\n";
  EXPECT_THAT(reading("d.csv", start + "a,b,c\n"), refuses_with("d.csv:4: this row has 3 cells"));
  EXPECT_THAT(reading("d.csv", start + "a,\"b\nc,d\n"), refuses_with("d.csv:4: a quote is never"));
  EXPECT_THAT(reading("d.csv", start + "\"a\" b,c\n"), refuses_with("d.csv:4: text follows"));
  EXPECT_THAT(reading("d.csv", start + "a\n"), refuses_with("d.csv:4: a row needs"));
  EXPECT_THAT(reading("d.csv", "q,a\n1,2\n"), refuses_with("but it starts with: q,a"));
  EXPECT_THAT(reading("d.csv", "text,text\na,b\n"), refuses_with("two columns are named"));
}

RC_GTEST_PROP(DataFile, ReadsBackAnyCsvCell, ()) {
  const std::vector<std::string> pieces{"a", "é", " ", ",", ";", "\t", "\"", "\n"};
  const std::string delimiter = *rc::gen::element(","s, ";"s, "\t"s);
  std::string bytes = "prompt" + delimiter + "completion\n";
  std::vector<std::string> expected;
  for (int row = 0; row < 3; ++row) {
    const std::string prompt = any_text_of(pieces) + "p";
    const std::string completion = any_text_of(pieces);
    bytes += fmt::format("\"{}\"{}\"{}\"\n", replaced(prompt, '"', "\"\""), delimiter,
                         replaced(completion, '"', "\"\""));
    expected.push_back(fmt::format("{}|{}", prompt, completion));
  }
  RC_ASSERT(rows_in("d.csv", bytes) == expected);
  RC_ASSERT(rows_in("d.csv", replaced(bytes, '\n', "\r\n")) == expected);
}

RC_GTEST_PROP(DataFile, ReadsOrRefusesAnyBytes, ()) {
  const std::string name = *rc::gen::element("d.csv"s, "d.json"s);
  const std::string bytes =
      any_text_of({"{", "}", "[", "]", "\"", "\\", ",", ":", "\n", "\r", " ", "text", "\"text\""});
  try {
    RC_ASSERT(!rows_in(name, bytes).empty());
  } catch (const InputError& error) {
    RC_ASSERT(std::string_view(error.what()).find(name) != std::string_view::npos);
  }
}

RC_GTEST_PROP(DataFile, CutsPlainTextIntoPassagesOfWholeCharacters, ()) {
  const std::string piece =
      "x" + any_text_of(*rc::gen::element(std::vector{"a"s, " "s, "\n"s, "😀"s},
                                          std::vector{"你"s, "\n"s}, std::vector{"😀"s, "é"s}));
  std::string text;
  while (text.size() < 10000)
    text += piece;
  const TempDir folder;
  const DataFile file(folder.write("book.txt", replaced(text, '\n', "\r\n")));
  std::string joined;
  for (int64_t index = 0; index < file.size(); ++index) {
    const std::string passage = file.passage(index);
    RC_ASSERT(passage.size() <= 4096U);
    RC_ASSERT((static_cast<unsigned char>(passage.front()) & 0xC0U) != 0x80U);
    joined += passage;
  }
  RC_ASSERT(joined == text.substr(0, text.find_last_not_of(" \n") + 1));
}

TEST(DataFile, ReadsRowsLongerThanItsWindowUpToALimit) {
  const std::string text(3 * mebibyte / 2, 'a');
  const std::string row = R"({"text": ")" + text + "\"}\n";
  EXPECT_TRUE(rows_in("d.jsonl", row + row) == std::vector(2, "|" + text));
  EXPECT_THAT(reading("d.jsonl", row + R"({"text": ")" + std::string(max_row_bytes, 'a') + "\"}"),
              refuses_with("d.jsonl:2: this row is longer than 16 MiB"));
}

TEST(DataFile, SaysWhatAFileIsThatHoldsNoRows) {
  EXPECT_THAT(reading("d.txt", "\xEF\xBB\xBF\r\n"), refuses_with("is empty"));
  EXPECT_THAT(reading("d.json", "[]"), refuses_with("has no rows"));
  EXPECT_THAT(reading("d.csv", "text\n"), refuses_with("has no rows"));
  EXPECT_THAT(reading("d.csv", "\xFF\xFEt\0"s), refuses_with("is UTF-16"));
  EXPECT_THAT(reading("d.txt", "t\0e\0"s), refuses_with("binary or UTF-16"));
  EXPECT_THAT(reading("d.jsonl.gz", "\x1F\x8B\x08"), refuses_with("gzip"));
  EXPECT_THAT(reading("d.parquet", "PAR1\x15\x04"), refuses_with("Parquet"));

  const TempDir folder;
  EXPECT_THAT([&] { DataFile{folder.path()}; }, refuses_with("is not a regular file"));
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT([&] { DataFile{folder.path() / "pipe"}; }, refuses_with("is a pipe"));
}

TEST(DataFile, NoticesThatItsFileHasChanged) {
  const TempDir folder;
  const DataFile file(folder.write("d.jsonl", R"({"text": "before"})"));
  folder.write("d.jsonl", R"({"text": "after!"})");
  EXPECT_THAT([&] { file.row(0); }, refuses_with("d.jsonl: has changed"));
  folder.write("d.jsonl", "");
  EXPECT_THAT([&] { file.row(0); }, refuses_with("d.jsonl: was truncated"));
  EXPECT_THAT([&] { file.row(0); }, refuses_with("Put it back"));
}

}  // namespace
}  // namespace shardlm
