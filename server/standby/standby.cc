#include "server/standby/standby.h"

#include <absl/functional/overload.h>
#include <spdlog/spdlog.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "server/standby/timing.h"

namespace accrual {

Standby::Standby(const Runtime& runtime, std::shared_ptr<Terms> terms, Options options)
    : runtime_(runtime),
      terms_(std::move(terms)),
      options_(std::move(options)),
      began_at_(runtime.clock()) {
  terms_->Follow();
}

void Standby::Handle(Event event) {
  if (const auto* asked = std::get_if<event::Asked>(&event)) return Describe(*asked->answer);
  if (outcome_) {
    if (const auto* late = std::get_if<event::Received>(&event)) Redirect(*late->stream);
    return;
  }
  std::visit(
      absl::Overload{
          [&](event::Received& received) { OnPeer(std::move(received)); },
          [&](event::Left& left) {
            std::erase(watchers_, left.stream);
            std::erase_if(events_, [&](const Event& held) {
              return std::get<event::Received>(held).stream == left.stream;
            });
          },
          [&](event::LeaderConnected& connected) { OnConnected(std::move(connected.leader)); },
          [&](event::Ordered& ordered) {
            silent_seconds_ = 0;
            if (!primary_ || !ordered.message.has_feed()) return;
            const absl::Status status = OnFeed(*ordered.message.mutable_feed());
            if (status.ok()) return;
            copy_.reset();
            const bool passes = absl::IsDataLoss(status) || absl::IsUnavailable(status);
            passes ? OnLost(status, /*for_good=*/false) : End(status);
          },
          [&](event::LeaderLost& lost) { OnLost(lost.reason, lost.for_good); },
          [&](event::Tick&) { OnTick(); },
          [&](event::Interrupt&) { End(absl::CancelledError("interrupted")); },
          [](auto&) {},
      },
      event);
}

void Standby::OnPeer(event::Received received) {
  if (received.message.hello().watch()) {
    watchers_.push_back(received.stream);
  } else if (claiming_) {
    events_.emplace_back(std::move(received));
  } else {
    Redirect(*received.stream);
  }
}

void Standby::Redirect(PeerStream& stream) const {
  if (options_.offer.index() == 0 && !holder_address_.empty()) {
    v1::ServerMessage message;
    message.mutable_leaders()->set_primary(holder_address_);
    stream.Send(std::move(message), {});
  }
  stream.Close(absl::UnavailableError("it is a standby"));
}

void Standby::OnConnected(std::shared_ptr<Connection> primary) {
  if (claiming_) return primary->Cancel();
  primary_ = std::move(primary);
  silent_seconds_ = 0;
  lease_seconds_ = terms_->own().lease_seconds();
  v1::ClientMessage message;
  message.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
  v1::Report::Offer& offer = *message.mutable_report()->mutable_offer() = options_.offer;
  offer.set_format(kCheckpointFormat);
  offer.set_standby(true);
  primary_->Send(std::move(message));
}

absl::Status Standby::OnFeed(v1::Feed& feed) {
  if (feed.has_term()) {
    RETURN_IF_ERROR(CheckStore(feed.term()));
    term_ = feed.term();
    met_primary_ = true;
    holder_address_ = term_->address();
    last_loss_ = absl::OkStatus();
    spdlog::info("standing by for shard {} at {}", options_.offer.index(),
                 Printable(holder_address_));
  }
  if (feed.has_term() || feed.order().has_start()) {
    lease_seconds_ =
        feed.has_term() ? feed.term().lease_seconds() : feed.order().start().lease_seconds();
    primary_->SetHeartbeat(kHeartbeatLeases * lease_seconds_);
  }
  if (feed.discard() || !copy_)
    copy_.emplace(options_.offer.index(), options_.offer.count(), runtime_);
  RETURN_IF_ERROR(copy_->Add(feed));
  if (feed.ready()) spdlog::info("caught up, and ready to take over");
  if (feed.has_leaders()) leaders_ = feed.leaders();
  if (!feed.mark()) return absl::OkStatus();
  v1::ClientMessage message;
  message.mutable_report()->set_received(true);
  primary_->Send(std::move(message));
  return absl::OkStatus();
}

absl::Status Standby::CheckStore(const v1::Term& term) const {
  const absl::StatusOr<v1::Term> stored =
      ReadTerm(runtime_.disk, options_.offer.index(), term.number());
  if (!stored.ok() && !absl::IsNotFound(stored.status())) return stored.status();
  if (stored.ok() && stored->holder() == term.holder()) return absl::OkStatus();
  return BadInput(runtime_.disk.PathOf(""), " is not the folder that the primary at ",
                  term.address(), " writes to; a standby needs the same --out, on a shared file ",
                  "system or in a bucket");
}

void Standby::OnLost(const absl::Status& reason, bool for_good) {
  if (reason.ok()) return End(reason);
  if (absl::IsAborted(reason)) return End(Annotate(reason, "the primary stopped the job"));
  if (for_good) return End(Annotate(reason, "the primary"));
  if (!IsLoss(reason)) return End(Annotate(reason, "the primary refused this standby"));
  if (!primary_) return;
  const std::optional<v1::Term> term = term_;
  Disconnect();
  if (term && ready()) {
    spdlog::warn("lost the primary: {}; taking over", Printable(reason.message()));
    return Claim(term->number() + 1, /*paired=*/true, /*insist=*/true);
  }
  copy_.reset();
  if (std::exchange(last_loss_, reason) != reason)
    spdlog::info("no place at the primary: {}; asking again", Printable(reason.message()));
}

void Standby::OnTick() {
  const double passed = gap_.Next(runtime_.clock());
  alone_seconds_ = term_ ? 0 : alone_seconds_ + passed;
  silent_seconds_ += passed;
  // A primary that is still starting sends nothing until it lets the standby in.
  if (primary_ && silent_seconds_ > (term_ ? kTakeOverLeases : 1) * lease_seconds_) {
    OnLost(SilentFor(silent_seconds_),
           /*for_good=*/false);
  }
  if (const absl::Status status = Decide(terms_->view()); !status.ok()) End(status);
}

absl::Status Standby::Decide(const Terms::View& view) {
  if (view.held) {
    Promote();
    return absl::OkStatus();
  }
  // Once the store has answered, a failure is taken to pass.
  if (!view.read) {
    const bool patient = !absl::IsInvalidArgument(view.error) &&
                         runtime_.clock() < began_at_ + options_.store_timeout;
    return patient ? absl::OkStatus() : view.error;
  }
  if (!met_primary_ && absl::IsInvalidArgument(view.error)) return view.error;
  if (std::exchange(claiming_, view.claiming) && !view.claiming) {
    if (ready()) spdlog::info("the primary has gone on without this standby");
    copy_.reset();
    for (const Event& held : TakeEvents()) Redirect(*std::get<event::Received>(held).stream);
  }
  if (alone_seconds_ > options_.connect_timeout + view.newest.lease_seconds()) {
    return absl::DeadlineExceededError(absl::StrCat(
        "found no primary to stand by for within ", FormatDuration(options_.connect_timeout), " (",
        view.error.ok() ? (last_loss_.ok() ? "none answered" : last_loss_.message())
                        : view.error.message(),
        "); check the addresses, or raise --connect-timeout"));
  }
  if (claiming_ || term_) return absl::OkStatus();

  const v1::Term& newest = view.newest;
  const v1::Term& own = terms_->own();
  const bool was_own = newest.address() == own.address() && newest.host() == own.host();
  const double lease = newest.lease_seconds() > 0 ? newest.lease_seconds() : own.lease_seconds();
  // One that is started beside its primary leaves the folder's last run to that.
  const bool invited = view.released && (met_primary_ || !options_.asked);
  // With the holder's address, it waits only to see that this is no Pod which is still ending. But
  // a standby with the state must come first.
  const double patience = (was_own && !newest.paired() ? kOwnAddressLeases : 1) * lease;
  const bool free =
      newest.number() == 0 ? !options_.asked : invited || view.silent_seconds >= patience;
  if (free && view.error.ok()) {
    Claim(newest.number() + 1, /*paired=*/options_.asked, /*insist=*/false);
  } else if (options_.asked || (newest.paired() && !options_.overwrite)) {
    if (!options_.can_dial && view.alive)
      return BadInput("to stand by for ", newest.address(), ", this server needs --tls-ca");
    if (!was_own && newest.number() > 0 && options_.can_dial)
      options_.dial(holder_address_ = newest.address());
  } else if (view.alive && runtime_.clock() >= began_at_ + options_.lock_timeout) {
    return BadInput(runtime_.disk.PathOf(""), ": another server is using this folder for shard ",
                    options_.offer.index(), ", at ", newest.address(),
                    "; stop it, or choose another with --out");
  }
  return absl::OkStatus();
}

void Standby::Claim(int64_t number, bool paired, bool insist) {
  Disconnect();
  claiming_ = true;
  terms_->Claim(number, paired, insist);
}

void Standby::Promote() {
  takeover_ = {.terms = terms_, .leaders = leaders_};
  if (copy_ && copy_->ready()) copy_->MoveTo(*takeover_);
  copy_.reset();
  Disconnect();
  for (const auto& watcher : std::exchange(watchers_, {})) watcher->Close(absl::OkStatus());
  outcome_ = absl::OkStatus();
}

void Standby::Disconnect() {
  if (primary_) std::exchange(primary_, nullptr)->Cancel();
  term_.reset();
}

void Standby::End(const absl::Status& outcome) {
  Disconnect();
  for (const auto& watcher : std::exchange(watchers_, {})) Redirect(*watcher);
  for (const Event& held : TakeEvents()) Redirect(*std::get<event::Received>(held).stream);
  outcome_ = outcome;
}

void Standby::Describe(v1::JobStatus& status) const {
  const Shard* shard = copy_ ? copy_->shard() : nullptr;
  status.set_shard(options_.offer.index());
  status.set_shards(options_.offer.count());
  status.set_name(shard != nullptr ? shard->start().job().name() : options_.offer.job().name());
  status.set_primary(holder_address_);
  status.set_state(claiming_ ? "taking over"
                   : ready() ? "standing by"
                   : term_   ? "catching up"
                             : "waiting for its primary");
  v1::JobStatus::Standby& self = *status.add_standbys();
  self.set_shard(options_.offer.index());
  self.set_address(options_.offer.address());
  self.set_ready(ready());
  if (shard == nullptr) return;
  status.set_incarnation(shard->start().incarnation());
  status.set_updates(shard->position().version());
}

}  // namespace accrual
