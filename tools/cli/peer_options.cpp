#include "tools/cli/peer_options.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "base/error.h"
#include "base/letters.h"

namespace tileq::cli {
namespace {

constexpr std::string_view kRunning =
    "perplexity imatrix compare generate chat tokenize bench bench-matmul";
constexpr std::string_view kScoring = "perplexity imatrix compare";
constexpr std::string_view kSampling = "generate chat";
constexpr int kSwitch = PeerOptions::kSwitch;

constexpr std::string_view kOwnKernels =
    "tileq chooses its own kernels, and always tiles attention";
constexpr std::string_view kOwnMemory = "tileq lays out its own memory and threads";
constexpr std::string_view kPlacing =
    "only --backend, -ngl, -ts, -ot and the like choose where tileq computes";
constexpr std::string_view kOneDevice = "this command works on one device";
constexpr std::string_view kLogging = "tileq has one kind of log";
constexpr std::string_view kOtherPrograms = "it is for another kind of program or model";
constexpr std::string_view kNoSampling = "nothing is sampled";
constexpr std::string_view kFewSamplers =
    "tileq samples only by --temp, --top-k, --top-p, --min-p and --repeat-penalty";
constexpr std::string_view kOwnRope =
    "tileq takes RoPE from the model's keys, which --override-kv sets";
constexpr std::string_view kNoChat = "generate only continues a text; see tileq chat";
constexpr std::string_view kByTemplate = "chat always takes turns, by a Jinja template";
constexpr std::string_view kOwnLayout = "tileq writes each tensor once";
constexpr std::string_view kWholeText = "tileq scores only whole chunks of a text";

// The first row with the command and the name holds.
// clang-format off
constexpr PeerOptions kPeerOptions[] = {
    {"chat", "--jinja -cnv --conversation -i --interactive -if --interactive-first -sp --special",
     0, "*", kByTemplate},
    {"chat", "--no-jinja -no-cnv --no-conversation --in-prefix-bos", 0, "", kByTemplate},
    {"chat", "--in-prefix --in-suffix -r --reverse-prompt", 1, "", kByTemplate},
    {"chat", "--reasoning-budget", 1, "-1", "--reasoning off and -n shorten a reply"},
    {"chat", "--prompt-cache", 1, "*", kOwnMemory},
    {"chat", "--display-prompt --no-display-prompt --show-timings --no-show-timings", 0, "*", kLogging},

    {kRunning,
     "-fa --flash-attn -no-fa --no-flash-attn -fmoe --fused-moe -no-fmoe --no-fused-moe -no-fug "
     "--no-fused-up-gate -no-mmad --no-fused-mul-multiadd -rtr --run-time-repack --repack -mqkv "
     "--merge-qkv -muge --merge-up-gate-experts --merge-up-gate-exps -rcache --rope-cache -gr "
     "--graph-reuse -no-gr --no-graph-reuse -sas --scheduler-async -khad --k-cache-hadamard -vhad "
     "--v-cache-hadamard -w --warmup --no-warmup -wb --warmup-batch -vq --validate-quants "
     "--check-tensors",
     kSwitch, "*", kOwnKernels},
    {kRunning, "-mla --mla-use --mla-attn -amb --attention-max-batch --attn-max-batch -fdn "
     "--fused-delta-net -cuda --cuda-params",
     1, "*", kOwnKernels},
    {kRunning,
     "-mmp --mmap --no-mmap --mlock -dio --direct-io -ndio --no-direct-io -thp "
     "--transparent-huge-pages --no-host --defer-experts --prefetch-experts --swa-full "
     "--swa-compress -kvu --kv-unified -no-kvu --no-kv-unified --context-shift --no-context-shift",
     kSwitch, "*", kOwnMemory},
    {kRunning,
     "-tb --threads-batch -C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb "
     "--cpu-range-batch --cpu-strict --cpu-strict-batch --prio --prio-batch --poll --poll-batch "
     "--prefetch-experts-threads -dt --defrag-thold -mea --max-extra-alloc -wgt "
     "--worst-graph-tokens -np --parallel --keep --delay -lm --load-mode -b --batch-size",
     1, "*", kOwnMemory},
    // The commands that have these take them first.
    {kRunning, "-cmoe --cpu-moe -nopo --no-op-offload", kSwitch, "*", kOneDevice},
    {kRunning, "-ot --override-tensor -ncmoe --n-cpu-moe -ts --tensor-split", 1, "*", kOneDevice},
    {kRunning,
     "-nkvo --no-kv-offload -kvo --kv-offload -fit --fit --op-offload "
     "-no-ooae --no-offload-only-active-experts -smgs "
     "--split-mode-graph-scheduling -smf16 --split-mode-f16 -smf32 --split-mode-f32",
     kSwitch, "*", kPlacing},
    {kRunning,
     "-sm --split-mode -mg --main-gpu "
     "--max-gpu -dev --device -rpc --rpc -op --offload-policy -fitt --fit-target -fitc --fit-ctx "
     "--fit-margin -gfm --gpu-fit-margin -grt --graph-reduce-type -gap --graph-attn-precision",
     1, "*", kPlacing},
    {kRunning,
     "-v --verbose --log-verbose --verbose-prompt --log-disable --log-enable --log-colors "
     "--log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --minilog --perf --no-perf "
     "--progress --print-overrides -lsim --layer-similarity -co --color --simple-io",
     kSwitch, "*", kLogging},
    {kRunning, "-lv --verbosity --log-verbosity --log-file --log-format -ld --logdir -ptc "
     "--print-token-count",
     1, "*", kLogging},
    {kRunning,
     "-cb --cont-batching -nocb --no-cont-batching --metrics --jinja --no-jinja -no-cnv "
     "--no-conversation -st --single-turn -mli --multiline-input -ger --grouped-expert-routing "
     "-dsa --dsa -fidx --fused-indexer-topk -mtp --multi-token-prediction -no-mtp "
     "--no-multi-token-prediction -bs --backend-sampling --skip-chat-parsing "
     "--no-skip-chat-parsing --prompt-cache-all --prompt-cache-ro -rea --reasoning",
     kSwitch, "*", kOtherPrograms},
    {kRunning,
     "-a --alias --host --port --api-key -to --timeout --threads-http -cram --cache-ram -hft "
     "--hf-token --reasoning-format -md --model-draft -ngld --gpu-layers-draft -cd -td -ctkd -ctvd "
     "--draft --draft-max --draft-min --draft-p-min -ictk --indexer-cache-type-k -dsatk "
     "--dsa-top-k --hellaswag-tasks --winogrande-tasks --multiple-choice-tasks --spec-draft-type-k "
     "--spec-draft-type-v --cache-type-k-draft --cache-type-v-draft --reasoning-budget "
     "--reasoning-budget-message -hfv -hfrv --hf-repo-v -hffv --hf-file-v",
     1, "*", kOtherPrograms},

    {"tokenize bench-matmul", "-ctk --cache-type-k -ctv --cache-type-v", 1, "*", "there is no KV cache"},
    {kRunning, "-ctk-first --cache-type-k-first -ctk-last --cache-type-k-last -ctv-first "
     "--cache-type-v-first -ctv-last --cache-type-v-last",
     1, "", "-ctk and -ctv hold for every layer"},
    {kRunning, "-ser --smart-expert-reduction", 1, "-1 0", "tileq runs every expert that a token chooses"},
    {kRunning, "--rope-freq-base --yarn-orig-ctx", 1, "0", kOwnRope},
    {kRunning, "--rope-freq-scale --rope-scale --rope-scaling", 1, "", kOwnRope},
    {kRunning, "--yarn-ext-factor --yarn-attn-factor --yarn-beta-fast --yarn-beta-slow", 1, "-1", kOwnRope},
    {kRunning, "-gan --grp-attn-n", 1, "1", kOwnRope},
    {kRunning, "-gaw --grp-attn-w", 1, "*", kOwnRope},
    {kRunning, "--lora --lora-scaled --control-vector --control-vector-scaled "
     "--control-vector-layer-range --mmproj --image --audio",
     1, "", "tileq runs a text model alone"},
    {kRunning, "-hf -hfr --hf-repo -hff --hf-file -mu --model-url -dr --docker-repo",
     1, "", "name a model as a path, as OWNER/NAME on the hub, or as OWNER/NAME:FILE"},
    {kRunning, "--version --license -cl --cache-list --completion-bash --list-devices",
     0, "", "it prints facts of another program; see tileq --version"},
    {kRunning, "-embd --embedding --embeddings", kSwitch, "0", "tileq computes logits, not embeddings"},

    {kScoring, "--hellaswag --winogrande --multiple-choice", 0, "", kWholeText},
    {kScoring, "--ppl-stride --ppl-output-type", 1, "0", kWholeText},
    {kScoring, "-p --prompt", 1, "", "tileq scores the file that -f names"},
    {kScoring, "--perplexity --all-logits", 0, "*", kWholeText},
    {kScoring, "--ignore-eos --penalize-nl", 0, "*", kNoSampling},
    {kScoring,
     "-s --seed -n --predict --n-predict --temp --temperature --top-k --top-p --min-p --tfs "
     "--typical --typical-p --top-n-sigma --top-nsigma --repeat-penalty --repeat-last-n "
     "--presence-penalty --frequency-penalty --dynatemp-range --dynatemp-exp --mirostat "
     "--mirostat-lr --mirostat-ent --xtc-probability --xtc-threshold --dry-multiplier --dry-base "
     "--dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --adaptive-target "
     "--adaptive-decay --samplers --sampling-seq --sampler-seq -l --logit-bias --chat-template "
     "--chat-template-file --grammar --grammar-file -j --json-schema -jf --json-schema-file",
     1, "*", kNoSampling},
    {"imatrix", "--output-tensor-name", 1, "output.weight token_embd.weight",
     "--process-output covers the output matrix, tied or not"},
    {"imatrix", "--show-statistics", 0, "", "tileq reports only an imatrix's coverage of experts"},

    {kSampling, "--tfs --typical --typical-p", 1, "1", kFewSamplers},
    {kSampling, "--presence-penalty --frequency-penalty --dynatemp-range --mirostat "
     "--xtc-probability --dry-multiplier",
     1, "0", kFewSamplers},
    {kSampling, "--top-n-sigma --top-nsigma --adaptive-target", 1, "-1", kFewSamplers},
    // These only tune the samplers above.
    {kSampling, "--dynatemp-exp --mirostat-lr --mirostat-ent --xtc-threshold "
     "--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --adaptive-decay",
     1, "*", kFewSamplers},
    {kSampling, "--samplers --sampling-seq --sampler-seq -l --logit-bias --grammar --grammar-file "
     "-j --json-schema -jf --json-schema-file",
     1, "", kFewSamplers},
    {kSampling, "--ignore-eos", 0, "", "tileq stops where the model ends its text"},
    {"generate", "-cnv --conversation -i --interactive -if --interactive-first -sp --special "
     "--in-prefix-bos",
     0, "", kNoChat},
    {"generate", "-sys --system-prompt -sysf --system-prompt-file --chat-template "
     "--chat-template-file --in-prefix --in-suffix -r --reverse-prompt --prompt-cache",
     1, "", kNoChat},

    {"bench", "-tgb --threads-gen-batch", 1, "", "-t sets the threads of prompts and generation alike"},
    {"bench", "-oe --output-err", 1, "none", "results go only to stdout"},

    {"quantize", "--ignore-imatrix-rules", 0, "*", "no type requires an imatrix"},
    {"quantize", "--slow-iq2ks", 0, "*", kOtherPrograms},
    {"quantize", "--max-buffer-size", 1, "*", kOwnMemory},
    {"quantize", "--extra-output-tensor --prune-layers", 1, "", kOwnLayout},
    {"quantize", "--symmetric-q40", 0, "", "tileq has one encoder for Q4_0"},
    {"quantize", "--partial-requant", 0, "", "--donor takes over unchanged tensors"},
    {"quantize", "--per-layer-token-embedding-type", 1, "",
     "--custom-q per_layer_token_embd=TYPE does that"},

    {"convert", "--verbose", 0, "*", kLogging},
    {"convert", "--use-temp-file --no-lazy", 0, "*", kOwnMemory},
    {"convert", "--model-name --metadata", 1, "", "--override-kv sets keys"},
    {"convert", "--vocab-only --bigendian --mmproj --remote --mistral-format --fuse-qkv "
     "--fuse-gate-up-exps --no-tensor-first-split",
     0, "", "tileq converts a whole text model from a folder, to the ordinary layout"},
};

// CLI11 has no options of several letters after one dash.
constexpr std::pair<std::string_view, std::string_view> kOwnNames[] = {
    {"-ub", "--ubatch-size"},   {"-ngl", "--n-gpu-layers"},       {"--gpu-layers", "--n-gpu-layers"},
    {"-nr", "--no-repack"},     {"-ofreq", "--output-frequency"}, {"-okv", "--override-kv"},
    {"-pg", "--prompt-gen"},    {"-gp", "--gen-after-prompt"},    {"--predict", "--n-predict"},
    {"-bf", "--file"},          {"--binary-file", "--file"},      {"--temperature", "--temp"},
    {"-ctk", "--cache-type-k"}, {"-ctv", "--cache-type-v"},       {"-npl", "--n-parallel"},
    {"--usage", "--help"},      {"-sys", "--system-prompt"},      {"-sysf", "--system-prompt-file"},
    {"-st", "--single-turn"},   {"-mli", "--multiline-input"},    {"-rea", "--reasoning"},
    {"-hf", "--model"},         {"-hfr", "--model"},              {"--hf-repo", "--model"},
    {"-ts", "--tensor-split"},  {"-ot", "--override-tensor"},     {"-cmoe", "--cpu-moe"},
    {"-ncmoe", "--n-cpu-moe"},  {"-nopo", "--no-op-offload"},
};
// clang-format on

// So that 1.0 is 1.
std::string plainly(const std::string& value) {
  char* end = nullptr;
  const double number = std::strtod(value.c_str(), &end);
  return value.empty() || *end != '\0' ? to_lower(value) : concat(number);
}

}  // namespace

bool PeerOptions::is_harmless(const std::string& value) const {
  if (harmless == "*") return true;
  if (harmless.empty() || value.empty()) return false;
  std::istringstream list(value);
  for (std::string each; std::getline(list, each, ',');) {
    if (!is_listed(harmless, plainly(each))) return false;
  }
  return true;
}

const PeerOptions* find_peer_option(std::string_view command, std::string_view name) {
  const auto* found = std::ranges::find_if(kPeerOptions, [&](const PeerOptions& row) {
    return is_listed(row.commands, command) && is_listed(row.names, name);
  });
  return found == std::end(kPeerOptions) ? nullptr : found;
}

std::string_view own_name(std::string_view name) {
  for (const auto& [theirs, ours] : kOwnNames) {
    if (name == theirs) return ours;
  }
  return name;
}

}  // namespace tileq::cli
