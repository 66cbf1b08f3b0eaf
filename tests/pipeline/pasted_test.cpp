#include "pipeline/quantize/pasted.h"

#include "models/text/text.h"
#include "pipeline/jobs/quantize_inputs.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("quantize");

const std::string kPastedBlock = R"(custom="
## The "small" ones aren't worth $5
blk\..*\.attn_(k|v)\.weight$=q8_0

  # Experts [0-3]
blk\.[0-3]{1,2}\.ffn_down\.weight=iq3_ks
"
)";
const std::string kPastedScript = "#!/usr/bin/env bash\n\nOUT=\"$HOME/out\"\n" + kPastedBlock + R"(
custom=$(
  echo "$custom" | grep -v '^#' | \
  sed -Ez 's:\n+:,:g;s:,$::;s:^,::'
)
echo "rules: --custom-q $custom"

    #--dry-run \
numactl -N ${NODE} -m ${NODE} \
./bin/llama-quantize \
    --custom-q "$custom"\
    --imatrix /data/model.dat \
    --output-tensor-type q8_0 \
    /data/model.gguf "$OUT"/model.gguf \
    IQ2_KL \
    $(($(nproc) / 2)) 2>&1 | tee log
)";
const std::string kCleanRules =
    R"(blk\..*\.attn_(k|v)\.weight$=q8_0,blk\.[0-3]{1,2}\.ffn_down\.weight=iq3_ks,)";

std::string rules_pasted(const std::string& text) {
  std::string all;
  for (const Rule& rule : parse_rules(read_pasted(text).rules)) all += rule.text() + ',';
  return all;
}

TEST_CASE("a pasted recipe gives the rules that it holds, however it was copied") {
  const std::string first = R"(blk\..*\.attn_(k|v)\.weight$=q8_0)";
  const std::string second = R"(blk\.[0-3]{1,2}\.ffn_down\.weight=iq3_ks)";
  for (const std::string& text :
       {kPastedScript, kPastedBlock, kCleanRules, concat('\'', kCleanRules, '\''),
        concat("# It's plain\n", first, "\n\n", second),
        concat("## IQ2_KL\nIt's PPL = 3.1\n<details>\n\n```bash\n", kPastedScript,
               "```\n</details>"),
        concat(kPastedBlock, "custom=`echo \"$custom\" | grep -v '^#' | tr '\\n' ,`"),
        concat("--tensor-type '", first, "' \\\n  --tensor-type=\"", second, '"'),
        concat("llama-quantize --tensor-type ", first, " --tensor-type ", second, " a b Q4_0"),
        concat("ARGS=(\n --tensor-type '", first, "'\n)\nARGS+=(--tensor-type '", second,
               "')\nllama-quantize \"${ARGS[@]}\" a b Q4_0"),
        concat("T=iq3_ks\nexport q='", first, "'\nq+=\",", replace_all(second, "iq3_ks", "${T}"),
               "\"\nllama-quantize --custom-q \"$q\" a b 2"),
        concat("--custom-q \u201C", replace_all(kCleanRules, "\\", "\\\\"), "\u201D")}) {
    CAPTURE(text);
    CHECK(rules_pasted(text) == kCleanRules);
    CHECK(rules_pasted("\uFEFF" + replace_all(text, "\n", "\r\n")) == kCleanRules);
    CHECK(rules_pasted("> " + replace_all(text, "\n", "\n> ")) == kCleanRules);
  }
}

TEST_CASE("a pasted command's types hold unless options name others, and the rest is reported") {
  struct Warnings : Monitor {
    std::string all;
    void warn(const std::string& sentence) override { all += sentence + '\n'; }
  } warnings;
  QuantizeOptions options{.type = "iq2_kl", .rules = {kPastedScript}, .imatrix = "mine.dat"};
  CHECK(parse_recipe(options, warnings).output_type->name == "Q8_0");
  CHECK(warnings.all.empty());
  options = {.type = "Q4_0", .rules = {kPastedScript}, .output_type = "q6_k"};
  CHECK(parse_recipe(options, warnings).output_type->name == "Q6_K");
  check_contains(warnings.all, "the --imatrix of the recipe's command is not taken over");
  check_contains(warnings.all, "has the TYPE IQ2_KL, but Q4_0 is used");
}

TEST_CASE("a pasted recipe whose rules cannot be known is refused, with the cause") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"custom=\"\na=q8_0\n", "the \" in line 1 is never closed"},
      {"\nx=$(echo 'a'", "the $( in line 2 is never closed"},
      {"llama-quantize --custom-q \"$custom\" a b Q4_0", "the variable $custom"},
      {"--custom-q \"$(cat rules)\"", "the output of a command"},
      {kPastedBlock + "x=$(echo \"$custom\" | sed s/q8/q4/)\nquantize --custom-q $x", "a command"},
      {"for i in 1 2; do\n A+=(--tensor-type \"blk.$i.=q8_0\")\ndone", "the variable $i"},
      {"llama-quantize --tensor-type-file r.txt a b Q4_0", "in the file r.txt"},
      {kPastedScript + kPastedScript, "holds 2 recipes"},
      {kPastedBlock + kPastedBlock, "holds 2 recipes"},
      {"attn_k=q8_0 'attn_v=q8_0'", "could be a rule or a variable"},
      {"echo 'hello'", "holds no rule"}};
  for (const auto& each : cases) check_refused(each.second, [&] { rules_pasted(each.first); });
}

TEST_CASE("a script that is cut anywhere is read or refused") {
  int refused = 0;
  for (size_t at = 0; at < kPastedScript.size(); ++at) {
    for (const std::string& part : {kPastedScript.substr(0, at), kPastedScript.substr(at)})
      refused += refusal([&] { rules_pasted(part); }) == "accepted" ? 0 : 1;
  }
  CHECK(refused > std::ssize(kPastedBlock));
}

TEST_CASE("a rule that asks for the floats that norms have anyway is not reported") {
  Recipe recipe{preset_named("Q4_0")};
  recipe.rules = parse_rules("attn_norm=f32,ffn_norm=q8_0");
  CHECK(idle_settings(recipe, small_llama()) ==
        std::vector<std::string>{"the rule ffn_norm=q8_0 matches no tensor that can be quantized"});
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
