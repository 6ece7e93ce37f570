#include <gtest/gtest.h>

#include "serve/responses/store.h"

namespace shardlm::serve::responses {
namespace {

TEST(ResponseStore, TheLongestUnusedMakesRoomForOneMore) {
  Store store(2, 1000);
  store.add({.id = "a"});
  store.add({.id = "b"});
  EXPECT_TRUE(store.find("a", ""));
  store.add({.id = "c"});
  EXPECT_TRUE(store.find("a", ""));
  EXPECT_FALSE(store.find("b", ""));
  EXPECT_TRUE(store.find("c", ""));
}

TEST(ResponseStore, EveryPartCountsTowardsItsBytes) {
  const std::string text(30, 'x');
  Store store(10, 100);
  store.add({.id = "a", .body = text});
  store.add({.id = "b", .conversation = text});
  store.add({.id = "c", .output = {{"i", text}}});
  store.add({.id = "d", .body = text, .conversation = text});
  EXPECT_FALSE(store.find("a", ""));
  EXPECT_FALSE(store.find("b", ""));
  EXPECT_TRUE(store.find("c", ""));
  EXPECT_TRUE(store.find("d", ""));
}

TEST(ResponseStore, OneThatCannotFitPushesNoneOut) {
  Store store(10, 100);
  store.add({.id = "a"});
  store.add({.id = "b", .body = std::string(101, 'x')});
  EXPECT_TRUE(store.find("a", ""));
  EXPECT_FALSE(store.find("b", ""));
}

}  // namespace
}  // namespace shardlm::serve::responses
