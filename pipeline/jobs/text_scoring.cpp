#include "pipeline/jobs/text_scoring.h"

#include <cstring>

#include "pipeline/model_hashes.h"

namespace tileq {
namespace {

constexpr const char* kLogitsStart = "logits.";

std::vector<TokenScore> scores_in(const std::string& bytes) {
  std::vector<TokenScore> scores(bytes.size() / sizeof(TokenScore));
  std::ranges::copy(bytes, reinterpret_cast<char*>(scores.data()));
  return scores;
}

// Other ranks pass their records of a chunk through the folder, in one file.
class LogitsPassing {
 public:
  explicit LogitsPassing(const TextScoring& job) : job_(job), records_(job.chunks.scored()) {}

  void save(int64_t record, std::string_view bytes) {
    if (job_.writer != nullptr) return job_.writer->write(record, bytes);
    records_[record % job_.chunks.scored()] = bytes;
  }

  void send(int64_t chunk) {
    if (job_.writer != nullptr) return;
    std::string all;
    for (std::string& record : records_) all += std::exchange(record, {});
    job_.folder.put(concat(kLogitsStart, chunk), all);
  }

  void collect(int64_t chunk) const {
    if (job_.writer == nullptr) return;
    const auto all = job_.folder.get<std::string>(concat(kLogitsStart, chunk));
    const int64_t scored = job_.chunks.scored();
    const size_t each = all.size() / scored;
    for (int64_t i = 0; i < scored; ++i)
      job_.writer->write(chunk * scored + i, std::string_view(all).substr(i * each, each));
    job_.folder.remove(concat(kLogitsStart, chunk));
  }

 private:
  const TextScoring& job_;
  std::vector<std::string> records_;
};

}  // namespace

Scores TextScoring::score(TextRunner& runner, const ModelData& model) const {
  Ranks& ranks = *run.ranks;
  const std::string start = concat(name_for(runner.name() + base_name), ".scores.");
  Scores scores;
  int64_t done = 0;
  // A file of logits does not outlive a stop, so all its chunks are needed again.
  for (; resume && !saves_logits && done < chunks.count(); ++done) {
    const std::string saved = ranks.from_first(
        ranks.is_first() ? folder.find<std::string>(concat(start, done)).value_or("") : "");
    if (saved.empty()) break;
    scores.add(scores_in(saved), base != nullptr);
  }
  if (done > 0) monitor.log(concat("reused ", done, " chunks"));
  if (done < chunks.count()) runner.start(folder, done, StageCalls::resuming(resume));

  LogitsPassing logits(*this);
  Scorer scorer{runner.vocabulary(), run.threads, {}, base};
  if (saves_logits)
    scorer.save = [&](int64_t record, std::string_view bytes) { logits.save(record, bytes); };
  monitor.advance({stage, done, chunks.count(), scores.loss});
  while (done < chunks.count()) {
    std::vector<TokenScore> own;
    if (const int64_t chunk = done + ranks.index(); chunk < chunks.count()) {
      own = scorer.score(chunks, chunk, [&](const auto& take) { runner.evaluate(chunk, take); });
      if (saves_logits) logits.send(chunk);
      refuse_changes(model);
    }
    const std::vector<std::string> round = ranks.all_gather(std::string(bytes_of<TokenScore>(own)));
    for (size_t rank = 0; rank < round.size() && done < chunks.count(); ++rank) {
      if (rank > 0) logits.collect(done);
      if (ranks.is_first() && !saves_logits) folder.put(concat(start, done), round[rank]);
      scores.add(scores_in(round[rank]), base != nullptr);
      monitor.advance({stage, ++done, chunks.count(), scores.loss});
    }
  }
  runner.stop();
  return scores;
}

}  // namespace tileq
