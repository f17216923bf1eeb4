#include "common/store/s3/sdk.h"

#include <aws/core/Aws.h>
#include <aws/core/client/ClientConfiguration.h>
#include <aws/core/http/curl/CurlHttpClient.h>
#include <aws/core/http/standard/StandardHttpRequest.h>
#include <aws/core/platform/Environment.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <memory>
#include <string>

#include "common/base/files.h"
#include "common/base/status.h"

namespace accrual {
namespace {

namespace http = Aws::Http;

// The libraries know only the bundle of the machine that built them. Empty leaves them with that.
std::string FindAuthorities() {
  for (const char* variable : {"AWS_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (std::string path = Aws::Environment::GetEnv(variable); !path.empty()) return path;
  }
  std::error_code ignored;
  const std::string packaged =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / "../lib/cacert.pem";
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", packaged.c_str()}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "";
}

// Gives the authorities also to the clients that the SDK makes for itself, to fetch credentials.
class HttpClients : public http::HttpClientFactory {
 public:
  explicit HttpClients(std::string authorities) : authorities_(std::move(authorities)) {}

  void InitStaticState() override { http::CurlHttpClient::InitGlobalState(); }

  std::shared_ptr<http::HttpClient> CreateHttpClient(
      const Aws::Client::ClientConfiguration& given) const override {
    Aws::Client::ClientConfiguration configuration = given;
    configuration.caFile = authorities_;
    return std::make_shared<http::CurlHttpClient>(configuration);
  }

  std::shared_ptr<http::HttpRequest> CreateHttpRequest(
      const Aws::String& uri, http::HttpMethod method,
      const Aws::IOStreamFactory& streams) const override {
    return CreateHttpRequest(http::URI(uri), method, streams);
  }

  std::shared_ptr<http::HttpRequest> CreateHttpRequest(
      const http::URI& uri, http::HttpMethod method,
      const Aws::IOStreamFactory& streams) const override {
    auto request = std::make_shared<http::Standard::StandardHttpRequest>(uri, method);
    request->SetResponseStreamFactory(streams);
    return request;
  }

 private:
  std::string authorities_;
};

absl::Status Start() {
  const std::string authorities = FindAuthorities();
  if (!authorities.empty() && access(authorities.c_str(), R_OK) != 0) {
    return BadInput(FileError(authorities, "read it").message(),
                    "; check AWS_CA_BUNDLE and SSL_CERT_FILE");
  }
  Aws::SDKOptions options;
  options.loggingOptions.logLevel = Aws::Utils::Logging::LogLevel::Off;
  options.httpOptions.preservePathSeparators = true;
  options.httpOptions.httpClientFactory_create_fn = [authorities] {
    return std::make_shared<HttpClients>(authorities);
  };
  // These two serve a web identity, whose credentials do not come through curl. One thread is
  // enough, where the SDK would start one for each core.
  options.ioOptions.clientBootstrap_create_fn = [] {
    Aws::Crt::Io::EventLoopGroup threads(1);
    Aws::Crt::Io::DefaultHostResolver resolver(threads, /*maxHosts=*/8, /*maxTTL=*/30);
    return std::make_shared<Aws::Crt::Io::ClientBootstrap>(threads, resolver);
  };
  options.ioOptions.tlsConnectionOptions_create_fn = [authorities] {
    auto tls = Aws::Crt::Io::TlsContextOptions::InitDefaultClient();
    if (!authorities.empty()) tls.OverrideDefaultTrustStore(nullptr, authorities.c_str());
    const Aws::Crt::Io::TlsContext context(tls, Aws::Crt::Io::TlsMode::CLIENT);
    return std::make_shared<Aws::Crt::Io::TlsConnectionOptions>(context.NewConnectionOptions());
  };
  // The SDK's threads inherit this mask, and so never take a signal that the program waits for.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  Aws::InitAPI(options);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return absl::OkStatus();
}

}  // namespace

absl::Status StartSdk() {
  static const absl::Status started = Start();
  return started;
}

}  // namespace accrual
