#include "tools/report/divergence_report.h"

#include <fmt/format.h>

namespace tileq {
namespace {

std::string line(std::string_view label, double value, double error) {
  return fmt::format("{}: {:10.6f} ± {:10.6f}\n", label, value, error);
}

std::string percent_line(std::string_view label, double value, double error) {
  return fmt::format("{}: {:6.3f} ± {:5.3f} %\n", label, 100 * value, 100 * error);
}

std::string quantile_label(double percent) {
  if (percent == 100) return "Maximum";
  if (percent == 0) return "Minimum";
  return percent == 50 ? "Median " : fmt::format("{:4.1f}%  ", percent);
}

std::string perplexities(const Scores& scores) {
  const auto row = [](std::string_view label, double value, double error) {
    return line(fmt::format("{:<30}", label), value, error);
  };
  const auto exponential = [&](std::string_view label, const Mean& mean) {
    return row(label, std::exp(mean.value()), std::exp(mean.value()) * mean.standard_error());
  };
  const double ours = scores.loss.standard_error();
  const double base = scores.base_loss.standard_error();
  const double extra = scores.extra_loss.standard_error();
  const double covariance = (ours * ours + base * base - extra * extra) / 2;
  const double ppl = std::exp(scores.loss.value());
  const double base_ppl = std::exp(scores.base_loss.value());
  const double variance =
      std::pow(ppl * ours, 2) + std::pow(base_ppl * base, 2) - 2 * ppl * base_ppl * covariance;
  return exponential("Mean PPL(Q)", scores.loss) + exponential("Mean PPL(base)", scores.base_loss) +
         fmt::format("Cor(ln(PPL(Q)), ln(PPL(base))): {:6.2f}%\n",
                     ours * base > 0 ? 100 * covariance / (ours * base) : 0) +
         row("Mean ln(PPL(Q)/PPL(base))", scores.extra_loss.value(), extra) +
         exponential("Mean PPL(Q)/PPL(base)", scores.extra_loss) +
         row("Mean PPL(Q)-PPL(base)", ppl - base_ppl, std::sqrt(std::max(variance, 0.0)));
}

std::string divergences(const Scores& scores) {
  std::string text =
      line("Mean    KLD", scores.divergence.value(), scores.divergence.standard_error());
  for (const double percent : {100.0, 99.9, 99.0, 95.0, 90.0, 50.0, 10.0, 5.0, 1.0, 0.1, 0.0}) {
    text += fmt::format("{} KLD: {:10.6f}\n", quantile_label(percent),
                        quantile(scores.divergences, percent / 100));
  }
  return text;
}

std::string probabilities(const Scores& scores) {
  Mean change;
  Mean square;
  for (const double each : scores.probability_changes) {
    change.add(each);
    square.add(each * each);
  }
  std::string text = percent_line("Mean    Δp", change.value(), change.standard_error());
  for (const double percent :
       {100.0, 99.9, 99.0, 95.0, 90.0, 75.0, 50.0, 25.0, 10.0, 5.0, 1.0, 0.1, 0.0}) {
    text += fmt::format("{} Δp: {:6.3f}%\n", quantile_label(percent),
                        100 * quantile(scores.probability_changes, percent / 100));
  }
  const double rms = std::sqrt(square.value());
  return text + percent_line("RMS Δp    ", rms, rms > 0 ? square.standard_error() / (2 * rms) : 0) +
         percent_line("Same top p", scores.same_top.value(), scores.same_top.standard_error());
}

}  // namespace

std::string divergence_report(Scores scores) {
  std::ranges::sort(scores.divergences);
  std::ranges::sort(scores.probability_changes);
  return "====== Perplexity statistics ======\n" + perplexities(scores) +
         "\n====== KL divergence statistics ======\n" + divergences(scores) +
         "\n====== Token probability statistics ======\n" + probabilities(scores) + "\n";
}

}  // namespace tileq
